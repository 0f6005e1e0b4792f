"""What happens between steps: the record, the progress bar, validation, checkpoints and stopping."""

import math
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from fire_train.config.manifest import read_manifest
from fire_train.errors import FireTrainError, Interrupted
from fire_train.images.files import NamedImage
from fire_train.images.tensors import to_picture
from fire_train.runtime.failures import leave_job_soon
from fire_train.runtime.process import STOP_SIGNALS
from fire_train.training.folder import BEST, CHECKPOINT
from fire_train.training.history import History
from fire_train.training.module import PriorTraining
from fire_train.training.optimizers import learning_rate, state_tensors
from fire_train.training.readback import Outcome, Readback
from fire_train.training.tracking import Tracker
from fire_train.training.validation import FIRE_SCORE, before_and_after, score_as_prior, validate
from fire_train.weights.bundle import save_bundle

MOST_BAD_STEPS_IN_A_ROW = 10
BLOWN_UP_LOSS = 100.0  # white is 1
PANELS = 4


class Supervisor(Callback):
    """Every rank has one and takes the same decisions. Only the first has a `history`, and only it writes."""

    def __init__(
        self,
        module: PriorTraining,
        held_out: Sequence[NamedImage],
        history: History | None,
        tracker: Tracker,
        advance: Callable[..., None],
        skipped: int,
    ) -> None:
        self.module, self.config, self.held_out = module, module.config, held_out
        self.history, self.tracker, self.advance = history, tracker, advance
        self.skipped, self.bad_steps, self.saved_step = skipped, 0, module.step
        self.recent: deque[Outcome] = deque(maxlen=50)
        self.stopping, self.signalled_at, self.signal = False, 0.0, signal.SIGTERM
        self.diverged = False
        best = self.config.out / BEST
        self.best_score = read_manifest(best).scores["validation"][FIRE_SCORE] if best.exists() else -math.inf

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        if trainer.world_size > 1:
            self._check_ranks_agree(trainer)
        self.readback = Readback(self.module.device)
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:  # Lightning puts the earlier handlers back when it ends
                signal.signal(number, self._on_signal)

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        if trainer.world_size > 1:
            leave_job_soon(exception)

    def _check_ranks_agree(self, trainer: Trainer) -> None:
        own = (self.module.step, self.module.prior.provenance.data_fingerprint)
        if trainer.strategy.broadcast(own) != own:
            raise FireTrainError(
                "The ranks see different data or checkpoints. Give all nodes the same data, and one shared out folder."
            )

    def _on_signal(self, number: int, _: Any) -> None:
        """Only sets a flag: the ranks agree on it at the step's end. A later, second Ctrl-C does not wait."""
        if number == signal.SIGINT and self.module.asked_to_stop and time.monotonic() > self.signalled_at + 2:
            raise KeyboardInterrupt
        if not self.module.asked_to_stop:
            self.module.asked_to_stop, self.signalled_at, self.signal = True, time.monotonic(), signal.Signals(number)

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        step = self.module.step
        self.readback.put(step, outputs["outcome"])
        saves = step == self.config.steps or step % self.config.checkpoint_every == 0
        for outcome in self.readback.take(everything=saves or self._validates(step)):
            self._record(outcome, trainer)
        self.diverged = self.bad_steps >= MOST_BAD_STEPS_IN_A_ROW
        if self.stopping or self.diverged:
            for outcome in self.readback.take(everything=True):
                self._record(outcome, trainer)
        # Weights that have begun to diverge never replace the last good checkpoint.
        if (saves or self.stopping) and self.bad_steps < min(2, step) and not self.diverged:
            self.diverged = not trainer.strategy.reduce_boolean_decision(self.module.gives_sane_output())
            if not self.diverged:
                self._save()
        trainer.should_stop = self.stopping or self.diverged

    def _validates(self, step: int) -> bool:
        return bool(self.held_out) and (step == self.config.steps or step % self.config.validation.every == 0)

    def _record(self, outcome: Outcome, trainer: Trainer) -> None:
        self.stopping |= bool(outcome.stop)
        self.skipped += int(outcome.skipped)
        self.bad_steps = self.bad_steps + 1 if outcome.skipped or outcome.loss > BLOWN_UP_LOSS else 0
        row = {
            "step": outcome.step,
            "loss": outcome.loss,
            "lr": learning_rate(self.config, outcome.step - 1),
            "images_per_second": round(self.config.batch_size / outcome.seconds, 3),
            "skipped": self.skipped,
        }
        if self._validates(outcome.step):
            with self.module.average.applied():
                row |= self._validate(outcome.step, trainer)
        if self.history:
            self.history.add(row)
        self.tracker.log(row)
        self.recent.append(outcome)
        loss = statistics.fmean([o.loss for o in self.recent if not o.skipped] or [outcome.loss])
        rate = self.config.batch_size * len(self.recent) / sum(o.seconds for o in self.recent)
        self.advance(
            note=f"loss {loss:.4f}  {rate:,.1f} images/s" + (f"  {self.skipped} skipped" if self.skipped else "")
        )

    def _validate(self, step: int, trainer: Trainer) -> dict[str, float]:
        prior, options = self.module.prior, self.config.validation
        place = (self.module.device, trainer.global_rank, trainer.world_size)
        scores = validate(prior, self.held_out, *place)
        self._show_panels(step)
        if self.config.keep == "best" or self.config.unrolls:
            scores[FIRE_SCORE] = score_as_prior(
                prior, self.held_out[: options.fire_images], self.config.problems(), *place
            )
            if self.history and self.config.keep == "best" and scores[FIRE_SCORE] > self.best_score:
                self.best_score = scores[FIRE_SCORE]
                provenance = prior.provenance.model_copy(update={"steps": step, "kept_step": step})
                kept = {"validation": {FIRE_SCORE: self.best_score}}
                save_bundle(prior, self.config.out / BEST, provenance=provenance, scores=kept)
        return scores

    def _show_panels(self, step: int) -> None:
        if self.tracker.run:
            shown = enumerate(self.held_out[:PANELS])
            panels = {
                image.name: before_and_after(self.module.prior, image, n, 0, self.module.device) for n, image in shown
            }
            self.tracker.log_panels(step, {name: to_picture(torch.cat(panel, 3)[0]) for name, panel in panels.items()})

    def _save(self) -> None:
        module = self.module
        if self.history is None:
            return
        self.history.sync()
        module.prior.provenance = module.prior.provenance.model_copy(update={"steps": module.step})
        optimizer = state_tensors(module.prior.restorer.network, module.own_optimizers) | module.average.tensors()
        state = {"micro_batch": module.micro_batch, "skipped": self.skipped}
        save_bundle(module.prior, self.config.out / CHECKPOINT, optimizer, training=state)
        self.saved_step = module.step

    def raise_unless_finished(self) -> None:
        kept = (
            f"The checkpoint of step {self.saved_step:,} is kept" if self.saved_step else "There is no checkpoint yet"
        )
        if (self.stopping or self.module.asked_to_stop) and not self.diverged:
            raise Interrupted(
                f"Stopped at step {self.module.step:,}. {kept}: run the same command to go on.", self.signal
            )
        if self.diverged or self.saved_step != self.config.steps:
            sign = f"{self.skipped:,} steps were not finite" if self.skipped else "the network's output has blown up"
            raise FireTrainError(
                f"Training has diverged by step {self.module.step:,}: {sign}.\n"
                f"{kept}. Start a new run with a lower lr, or with precision=fp32."
            )
