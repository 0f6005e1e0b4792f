"""The clean images of an evaluation, and their measurements."""

import hashlib
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fire_train.cells import Cell
from fire_train.degradations import Degradation
from fire_train.errors import FireTrainError
from fire_train.images.files import NamedImage, is_gray
from fire_train.images.finding import survey
from fire_train.images.hashes import sketch
from fire_train.images.levels import to_unit
from fire_train.images.tensors import to_batch
from fire_train.methods import Method, Plan
from fire_train.problem import InverseProblem
from fire_train.rng import Rng

MOST_BYTES_IN_MEMORY = 1 << 30


@dataclass(frozen=True)
class Case:
    """One image. `sketch` is its perceptual hash."""

    name: str
    digest: str
    sketch: bytes
    size: tuple[int, ...]
    gray: bool
    load: Callable[[], np.ndarray]

    @classmethod
    def of(cls, image: NamedImage) -> "Case":
        pixels = np.ascontiguousarray(image.pixels)
        levels = np.rint(pixels * 65535).astype(np.uint16)  # the same for an 8-bit image and its 16-bit copy
        digest = hashlib.sha256(str(pixels.shape).encode() + levels.tobytes()).hexdigest()
        return cls(image.name, digest, sketch(pixels), pixels.shape[:2], is_gray(levels), lambda: pixels)


class _Decoded:
    """Each image is decoded once and kept, in a temporary file if the set is large.

    What is scored is then what was digested, even if the user's file is replaced meanwhile.
    """

    def __init__(self, white_level: float | None) -> None:
        self.file, self.white_level = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY), white_level  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def keep(self, name: str, stored: np.ndarray) -> Case:
        start, shape, dtype, size = self.file.seek(0, 2), stored.shape, stored.dtype, stored.nbytes
        try:
            self.file.write(stored.tobytes())
        except OSError as error:
            raise FireTrainError(
                f"Cannot keep the decoded images in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR elsewhere."
            ) from error

        def load() -> np.ndarray:
            self.file.seek(start)
            return to_unit(np.frombuffer(self.file.read(size), dtype).reshape(shape), self.white_level)

        return replace(Case.of(NamedImage(name, to_unit(stored, self.white_level))), load=load)


def find_cases(sources: Sequence[Path], white_level: float | None) -> list[Case]:
    decoded = _Decoded(white_level)
    return [decoded.keep(name, pixels) for name, _, pixels in survey(sources, white_level)]


def plans_for(methods: Iterable[Method], cells: Sequence[Cell], cases: Sequence[Case]) -> list[tuple[Plan, list[Case]]]:
    """Each method's plan for each cell, with its cases. Gray ones have a plan of their own."""
    kinds = {gray: own for gray in (False, True) if (own := [case for case in cases if case.gray == gray])}
    return [(method.plan(cell, gray), own) for method in methods for cell in cells for gray, own in kinds.items()]


def as_one_kind(cases: Sequence[Case]) -> list[Case]:
    """For a mean over a whole set with one plan: gray images among coloured ones count as coloured."""
    gray = all(case.gray for case in cases)
    return [replace(case, gray=gray) for case in cases]


def measure(
    cases: Sequence[Case], degradation: Degradation, seed: int, device: torch.device
) -> tuple[Tensor, InverseProblem, Rng]:
    """The truths, their measurement and a solver's randomness. All follow from the seed and each image's pixels.

    Gray images are measured in one channel: three, each with its own noise, would tell more than a gray camera does.
    """
    pictures = to_batch([case.load() for case in cases], device)
    rng = Rng.of(seed, [case.digest for case in cases], device)
    truth = degradation.subject(pictures[:, :1] if all(case.gray for case in cases) else pictures, rng)
    return truth, degradation(truth, rng.split("measurement")), rng.split("solver")
