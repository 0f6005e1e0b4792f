"""A user's mask, from a file."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from fire_train.config.problems import MaskFileOptions
from fire_train.degradations.base import Degradation
from fire_train.errors import FireTrainError
from fire_train.images.files import open_image, planes_of
from fire_train.physics import Mask
from fire_train.rng import Rng
from fire_train.runtime.terminal import say

LOSSLESS_EDGE, LOSSY_EDGE = 0.002, 0.15  # how far from black or white a pixel must be to count as partly covered

_say_once = cache(say)


class MaskFile(Degradation):
    """The same mask for every image: an image that is white where observed, or transparent in the holes.

    `white` and `black` say which pixels are wholly so. A soft edge is neither, and so is never taken for good.
    """

    def __init__(self, options: MaskFileOptions) -> None:
        super().__init__(options)
        level, self.by_alpha, edge = _read(options.file)
        self.white, self.black = level >= 1 - edge, level <= edge
        self.observed = torch.from_numpy(self.white)

    def check_size(self, height: int, width: int) -> None:
        if self.observed.shape != (height, width):
            rows, columns = self.observed.shape
            raise FireTrainError(
                f"The mask {self.options.file} is {columns}x{rows}, but an image is {width}x{height}. They must match."
            )

    def operator(self, x: Tensor, rng: Rng) -> Mask:
        self.check_size(*x.shape[-2:])
        return Mask(self.observed.to(x.device).expand(len(x), 1, -1, -1))


def _read(path: Path) -> tuple[np.ndarray, bool, float]:
    """Levels from 0 to 1, whether they are those of alpha, and how exact they are."""
    with open_image(path) as image:
        if image.count > 1:
            raise FireTrainError(f"The mask {path} has {image.count} planes. Give one, which then serves every plane.")
        (plane,) = planes_of(image)
    by_alpha = plane.alpha is not None and bool(np.ptp(plane.alpha))
    level = np.asarray(plane.alpha if by_alpha else plane.pixels.mean(axis=2), np.float32)
    if not np.ptp(level):
        raise FireTrainError(
            f"The mask {path} has one value throughout. Make it white where observed and black in the holes."
        )
    level = (level - level.min()) / np.ptp(level)
    exact = by_alpha or not _rings(level)
    if by_alpha:
        _say_once(f"{path.name}: the mask is read from its transparency.")
    if exact and ((level > LOSSLESS_EDGE) & (level < 1 - LOSSLESS_EDGE)).any():
        _say_once(f"{path.name}: the mask's soft edges count as holes.")
    return level, by_alpha, LOSSLESS_EDGE if exact else LOSSY_EDGE


def _rings(level: np.ndarray) -> bool:
    """Whether compression has left specks, which unlike a soft edge are darker or brighter than all around them."""
    around = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)
    specks = (level < cv2.erode(level, around)) & (level > 1 - LOSSY_EDGE)
    return bool(specks.sum() > 0.02 * ((level < 1) & (level > 1 - LOSSY_EDGE)).sum())
