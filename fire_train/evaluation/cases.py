"""The clean images of an evaluation, and their measurements."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fire_train.config.problems import ProblemOptions
from fire_train.degradations import Degradation
from fire_train.images.files import NamedImage, is_gray, read_image
from fire_train.images.finding import survey
from fire_train.images.hashes import sketch
from fire_train.images.levels import to_unit
from fire_train.images.tensors import to_batch
from fire_train.problem import InverseProblem
from fire_train.rng import Rng
from fire_train.solvers.methods import Method, Plan


@dataclass(frozen=True)
class Case:
    """One image. Its pixels are read when needed, so that a large folder need not fit in memory."""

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


def find_cases(sources: Sequence[Path], white_level: float | None) -> list[Case]:
    return [
        replace(Case.of(NamedImage(name, to_unit(pixels, white_level))), load=partial(read_image, path, white_level))
        for name, path, pixels in survey(sources, white_level)
    ]


def plans_for(
    methods: Iterable[Method], problems: Sequence[ProblemOptions], cases: Sequence[Case]
) -> list[tuple[Plan, list[Case]]]:
    """Each method's plan for each problem, with its cases. Gray ones have a plan of their own."""
    kinds = {gray: own for gray in (False, True) if (own := [case for case in cases if case.gray == gray])}
    return [
        (method.plan(problem, gray), own) for method in methods for problem in problems for gray, own in kinds.items()
    ]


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
    truth = to_batch([case.load() for case in cases], device)
    truth = truth[:, :1] if all(case.gray for case in cases) else truth
    rng = Rng.of(seed, [case.digest for case in cases], device)
    return truth, degradation(truth, rng.split("measurement")), rng.split("solver")
