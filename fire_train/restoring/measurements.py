"""What the user says happened to their pictures, as a kernel, as the values that were seen, or as another operator."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fire_train.cells import Cell, cells_of
from fire_train.config.restoring import MeasurementOptions
from fire_train.degradations.blurs import Blur
from fire_train.degradations.kernel_cleaning import centred, trimmed
from fire_train.degradations.mask_files import MaskFile
from fire_train.errors import FireTrainError
from fire_train.images.files import is_gray
from fire_train.physics import Physics, mask_of
from fire_train.restoring.masks import bayer_mosaic, good_pixels
from fire_train.rng import Rng
from fire_train.runtime.terminal import say

LARGE_FRAME = 64  # pixels; the margins of a larger kernel are worth trimming


@dataclass(frozen=True)
class Measurement:
    """One plane. With neither a kernel nor a physics, the operator keeps the values that are `seen`."""

    pixels: np.ndarray
    """H x W x C."""
    cell: Cell
    kernel: np.ndarray | None = None
    seen: np.ndarray | None = None
    """H x W x 1 or C, if not all are."""
    physics: Physics | None = None
    clipped: np.ndarray | None = None
    """H x W x C: the values of a blurred picture that the sensor or the file could not hold, if any."""
    whitening: np.ndarray | None = None
    """A filter that makes the noise of a blurred picture white, if it is not."""

    @property
    def factor(self) -> int:
        return self.cell.degradation.options.downscale

    @property
    def is_blurred(self) -> bool:
        return self.kernel is not None and self.factor == 1

    def known(self) -> np.ndarray:
        """The pixels, with NaN where they were not seen."""
        return self.pixels if self.seen is None else np.where(self.seen, self.pixels, np.float32(np.nan))


class Instrument:
    """The problem of one command. Its files are read and checked once."""

    def __init__(self, options: MeasurementOptions, rng: Rng) -> None:
        self.options, self.rng, self.cell = options, rng, _the_cell(options)
        degradation, self.kernel = self.cell.degradation, None
        if isinstance(degradation, Blur):
            kernel, other = (degradation.normalised_kernels(each)[0] for each in (rng, rng.split("another")))
            self._check_fixed(kernel, other)
            self.kernel = self._placed(kernel.cpu().double().numpy())

    def measurement(self, stored: np.ndarray, notes: list[str]) -> Measurement:
        degradation = self.cell.degradation
        channels = degradation.options.channels or (1 if is_gray(stored) else 3)
        if self.options.name == "demosaic":
            pixels, seen = bayer_mosaic(stored, self.options.pattern, notes)
            return Measurement(pixels, self.cell, seen=seen)
        if channels not in (3, 1) or (channels == 1 and not is_gray(stored)):
            raise FireTrainError(f"problem={self.options.name} measures {channels} channels, which this image is not.")
        plain = Measurement(np.broadcast_to(stored[..., :channels], (*stored.shape[:2], channels)), self.cell)
        if isinstance(degradation, MaskFile):
            degradation.check_size(*stored.shape[:2])
            return replace(plain, seen=good_pixels(degradation, stored, self.options.holes, notes)[..., None])
        if self.kernel is not None or degradation.options.name == "noise" or not degradation.options.linear:
            return replace(plain, kernel=self.kernel)
        return self._with_physics(plain)

    def _placed(self, kernel: np.ndarray) -> np.ndarray:
        """A simulation and a sampling grid both say where the kernel's centre is."""
        options = self.options
        if options.kernel and not (
            options.trust or options.boundary == "circular" or self.cell.degradation.options.downscale > 1
        ):
            kernel = centred(kernel, lambda what: say(f"{self.cell.kernel}: {what} problem.trust=true leaves it."))
        kernel = trimmed(kernel) if max(kernel.shape) > LARGE_FRAME else kernel
        return kernel / kernel.sum()

    def _with_physics(self, plain: Measurement) -> Measurement:
        height, width, channels = plain.pixels.shape
        probe = self.rng.uniform(channels, height * plain.factor, width * plain.factor)
        physics, other = (self.cell.degradation.operator(probe, each) for each in (self.rng, self.rng.split("another")))
        if (y := physics.A(probe)).shape != (1, channels, height, width):
            raise FireTrainError(
                f"problem={self.options.name} does not give a picture of its image's shape, so no file holds what it "
                "measures. In Python, give the measurement and its physics to fire_train.solve."
            )
        self._check_fixed(y, other.A(probe))
        if (observed := mask_of(physics)) is None:
            return replace(plain, physics=physics)
        return replace(plain, seen=observed.expand_as(y)[0].permute(1, 2, 0).cpu().numpy() > 0, physics=physics)

    def _check_fixed(self, one: torch.Tensor, another: torch.Tensor) -> None:
        if not torch.allclose(one, another, atol=1e-6):
            raise FireTrainError(
                f"problem={self.options.name} is drawn at random, so the operator that made the image is unknown. "
                "Give each of its keys one value, or give problem=blur or problem=inpainting a file."
            )


def _the_cell(options: MeasurementOptions) -> Cell:
    cells = cells_of(options.as_problem())
    if (number := options.kernel_number or (1 if len(cells) == 1 else 0)) in range(1, len(cells) + 1):
        return cells[number - 1]
    raise FireTrainError(
        f"{options.kernel} holds {len(cells)} kernel{'s' * (len(cells) > 1)}. Say which blurred the image, with "
        f"problem.kernel_number from 1 to {len(cells)}. Of a z-stack, that is the plane in focus."
    )
