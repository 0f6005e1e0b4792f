"""`logger=wandb`. Nothing that goes wrong here stops a run."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fire_train.config.training import TrainConfig
from fire_train.runtime.addresses import anonymous
from fire_train.runtime.files import write_text
from fire_train.runtime.terminal import say

SECONDS_TO_WAIT = 30


class Tracker:
    """Does nothing unless `enabled`, and nothing more after its first fault."""

    def __init__(self, config: TrainConfig, enabled: bool) -> None:
        self.run: Any = None
        if enabled:
            with self._guarded():
                self._start(config)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            say(f"wandb is off for the rest of this run; metrics.csv has everything. ({error!s:.200})")

    def _start(self, config: TrainConfig) -> None:
        import wandb

        id_file = config.out / "wandb-id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(8))
        shown = anonymous(config.shareable())

        def start(**mode: Any) -> Any:
            settings = wandb.Settings(
                silent=True,
                console="off",
                init_timeout=SECONDS_TO_WAIT,
                login_timeout=SECONDS_TO_WAIT,
                finish_timeout=4 * SECONDS_TO_WAIT,
                x_disable_meta=True,  # the command line, with its paths and secrets
                disable_git=True,
                save_code=False,
            )
            project = os.environ.get("WANDB_PROJECT", "fire-train")
            run_id = id_file.read_text().strip()
            return wandb.init(
                project=project,
                name=config.out.name,
                id=run_id,
                resume="allow",
                dir=config.out,
                config=shown,
                settings=settings,
                **mode,
            )

        try:
            self.run = start()
        except wandb.Error as error:
            say(
                f"wandb logs offline, for `wandb sync {config.out / 'wandb'}/offline-*` to upload later. "
                f"({error!s:.200})"
            )
            wandb.teardown()
            self.run = start(mode="offline")
        self.run.define_metric("*", step_metric="step")  # wandb's own step would refuse the ones replayed after a kill

    def log(self, row: Mapping[str, float]) -> None:
        if self.run:
            with self._guarded():
                self.run.log(dict(row))

    def log_panels(self, step: int, panels: Mapping[str, np.ndarray]) -> None:
        if self.run:
            with self._guarded():
                import wandb

                images = [
                    wandb.Image((panel * 255).round().astype(np.uint8), caption=anonymous(name))
                    for name, panel in panels.items()
                ]
                self.run.log({"step": step, "truth, degraded, restored": images})

    def log_bundle(self, path: Path) -> None:
        if self.run:
            with self._guarded():
                self.run.log_artifact(str(path), name=f"prior-{self.run.id}", type="model")

    def close(self, failed: bool) -> None:
        if self.run:
            with self._guarded():
                self.run.finish(exit_code=int(failed))
