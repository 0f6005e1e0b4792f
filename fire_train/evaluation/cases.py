"""The clean images of an evaluation, and their measurements."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fire_train.degradations import Degradation
from fire_train.images import NamedImage, Span, check_spans, find_images, read_image, read_pixels, to_unit
from fire_train.pictures import to_batch
from fire_train.problem import InverseProblem
from fire_train.seeds import Rng


@dataclass(frozen=True)
class Case:
    """One image. Its pixels are read when needed, so that a large folder need not fit in memory."""

    name: str
    digest: str
    size: tuple[int, ...]
    load: Callable[[], np.ndarray]

    @classmethod
    def of(cls, image: NamedImage) -> "Case":
        pixels = np.ascontiguousarray(image.pixels)
        levels = np.rint(pixels * 65535).astype(np.uint16)  # the same for an 8-bit image and its 16-bit copy
        digest = hashlib.sha256(str(pixels.shape).encode() + levels.tobytes()).hexdigest()
        return cls(image.name, digest, pixels.shape[:2], lambda: pixels)


def find_cases(sources: Sequence[Path], white_level: float | None) -> list[Case]:
    cases, spans = [], []
    for name, path in find_images([str(source) for source in sources]):
        if (pixels := read_pixels(path)).itemsize > 1:
            spans.append(Span.of(name, pixels))
        case = Case.of(NamedImage(name, to_unit(pixels, white_level)))
        cases.append(replace(case, load=partial(read_image, path, white_level)))
    check_spans(spans, white_level)
    return cases


def measure(
    cases: Sequence[Case], degradation: Degradation, seed: int, device: torch.device
) -> tuple[Tensor, InverseProblem, Rng]:
    """The truths, their measurement and a solver's randomness. All follow from the seed and each image's pixels."""
    truth = to_batch([case.load() for case in cases], device)
    rng = Rng.of(seed, [case.digest for case in cases], device)
    return truth, degradation(truth, rng.split("measurement")), rng.split("solver")
