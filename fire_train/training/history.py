"""`metrics.csv`: the record of a run, with each step once."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fire_train.errors import FireTrainError
from fire_train.runtime.files import write_text
from fire_train.training.validation import FIRE_SCORE, SCORES

COLUMNS = ("step", "loss", "lr", "images_per_second", "skipped", *SCORES, FIRE_SCORE)


class History:
    """Opening it drops the rows after `step`: a kill left them, and those steps are about to be taken again."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        heading, *lines = (path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []) or [""]
        commas = heading.count(",")  # fewer in a run that an earlier release began: columns are only ever appended
        kept = [
            line + "," * (len(COLUMNS) - 1 - commas)
            for line in lines
            if (first := line.partition(",")[0]).isdecimal() and int(first) <= step and line.count(",") == commas
        ]
        write_text(path, "".join(f"{line}\n" for line in (",".join(COLUMNS), *kept)))
        self.file = path.open("ab", buffering=0)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FireTrainError(
                f"Cannot write {self.path}: {error.strerror}. The last checkpoint is intact."
            ) from error

    def add(self, row: dict[str, float]) -> None:
        line = ",".join(f"{row[name]:.9g}" if name in row else "" for name in COLUMNS).encode() + b"\n"
        with self._writing():
            while line:
                line = line[self.file.write(line) :]

    def sync(self) -> None:
        """Before a checkpoint, so that the record is never behind it."""
        with self._writing():
            os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()


def read_history(path: Path) -> list[dict[str, float]]:
    with path.open(newline="") as file:
        return [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]
