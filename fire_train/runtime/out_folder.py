"""A command's `out` folder: one job at a time, and nothing finished is overwritten."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fire_train.config.layers import heading, read_yaml, write_yaml, written_by
from fire_train.errors import FireTrainError, some
from fire_train.runtime.addresses import without_secrets
from fire_train.runtime.files import write_text
from fire_train.runtime.terminal import say

CONFIG = "config.yaml"


@contextmanager
def claim(out: Path, verb: str, outputs: Sequence[str]) -> Iterator[dict[str, Any] | None]:
    """Hold `out`, and yield the configuration that an earlier job left there. The lock dies with its process."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock").acquire(timeout=1)
    except Timeout:
        raise FireTrainError(f"Another job is running in {out}. Wait for it to end, or choose another out=.") from None
    except OSError as error:
        raise FireTrainError(f"Cannot use {out} as the out folder: {error.strerror}.") from error
    with lock:
        config = out / CONFIG
        ours = written_by(verb, config)
        if not ours and (found := [name for name in (CONFIG, *outputs) if (out / name).exists()]):
            raise FireTrainError(
                f"{out} holds {some(found)}, which `fire-train {verb}` did not write. Choose another out=."
            )
        yield read_yaml(config) if ours else None


def write_config(out: Path, verb: str, values: dict[str, Any]) -> None:
    write_text(out / CONFIG, f"{heading(verb)} Keep this line.\n{write_yaml(without_secrets(values))}")


def set_aside(out: Path, outputs: Sequence[str], label: str) -> None:
    """Move finished results into `earlier/`, with a copy of the configuration that made them."""
    if found := [name for name in outputs if (out / name).exists()]:
        folder, copies = out / "earlier" / label, 1
        while any((folder / name).exists() for name in found):
            folder = folder.with_name(f"{label}-{(copies := copies + 1)}")
        write_text(folder / CONFIG, (out / CONFIG).read_text("utf-8"))
        for name in found:
            (out / name).rename(folder / name)
        say(f"The earlier results are now in {folder}")
