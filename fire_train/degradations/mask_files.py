"""A user's mask, from a file."""

import torch
from torch import Tensor

from fire_train.config.problems import MaskFileOptions
from fire_train.degradations.base import Degradation
from fire_train.errors import FireTrainError
from fire_train.images.files import read_pixels
from fire_train.physics import Mask
from fire_train.rng import Rng


class MaskFile(Degradation):
    """The same mask for every image: an image that is white where observed."""

    def __init__(self, options: MaskFileOptions) -> None:
        super().__init__(options)
        gray = read_pixels(options.file).mean(axis=2)
        if gray.min() == gray.max():
            raise FireTrainError(
                f"The mask {options.file} has one value throughout. "
                "Make it white where observed and black in the holes."
            )
        self.observed = torch.from_numpy(gray > (gray.min() + gray.max()) / 2)

    def check_size(self, height: int, width: int) -> None:
        if self.observed.shape != (height, width):
            rows, columns = self.observed.shape
            raise FireTrainError(
                f"The mask {self.options.file} is {columns}x{rows}, but an image is {width}x{height}. They must match."
            )

    def operator(self, x: Tensor, rng: Rng) -> Mask:
        self.check_size(*x.shape[-2:])
        return Mask(self.observed.to(x.device).expand(len(x), 1, -1, -1))
