"""What all degradations share: y = Hx + w."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from fire_train.config.degradations import DegradationOptions, MeasuredOptions
from fire_train.config.operators import NoiseOptions
from fire_train.degradations.photons import with_photon_noise
from fire_train.errors import FireTrainError
from fire_train.physics import Identity, Physics, mask_of
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng

LUMA = (0.299, 0.587, 0.114)


@DEGRADATIONS.register(NoiseOptions)
class Degradation:
    """Gaussian noise alone. A subclass says how H is drawn, in `operator`."""

    strength: Any = 1.0
    """A schedule's factor on how much H degrades: a number, or a tensor with one value or one for each sample."""
    noise: Any = None
    """A schedule's standard deviation of w, in place of a draw from the range."""
    level: Any = None
    """The noise level that a schedule tells the network, in place of that of w."""

    def __init__(self, options: DegradationOptions) -> None:
        self.options: Any = options

    def operator(self, x: Tensor, rng: Rng) -> Physics:
        """Draw H for each image of `x`, from `rng` alone."""
        return Identity()

    def noise_level(self, rng: Rng) -> Tensor:
        return rng.split("sigma").between(self.options.noise)

    def at(self, strength: Any = None, noise: Any = None, level: Any = None) -> Self:
        """As it is at one iteration of a schedule."""
        changed = copy.copy(self)
        changed.strength, changed.noise, changed.level = 1.0 if strength is None else strength, noise, level
        return changed

    def stronger(self, values: Tensor) -> Tensor:
        """Each sample's `values` times its strength."""
        if not isinstance(self.strength, Tensor):
            return values * self.strength
        return values * _each(self.strength, len(values)).view(-1, *[1] * (values.ndim - 1))

    def subject(self, image: Tensor, rng: Rng) -> Tensor:
        """The x that a gray or RGB picture stands for in this problem."""
        return with_channels(image, self.options.channels)

    def __call__(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> InverseProblem:
        """An image that the downsampling does not divide is first extended to the right and below."""
        if x.ndim != 4:
            raise FireTrainError(f"Expected a batch of images, of shape (N, C, H, W), but got {tuple(x.shape)}.")
        rng = Rng.for_batch(rng, x)
        below, right = (-side % self.options.downscale for side in x.shape[-2:])
        with torch.autocast(x.device.type, enabled=False):
            x = functional.pad(x.float(), (0, right, 0, below), "replicate") if below or right else x.float()
            physics = self.operator(x, rng)
            y = clean = physics.A(x)
        sigma = self.noise_level(rng) if self.noise is None else self._scheduled(self.noise, x)
        ranged = any(part.noise[1] for part in (self.options, *self.options.leaves()))
        if ranged if self.noise is None else isinstance(self.noise, Tensor) or self.noise:
            noise = rng.split("noise").normal(*y.shape[1:]) * sigma.view(-1, *[1] * (y.ndim - 1))
            y = y + (noise if (observed := mask_of(physics)) is None else noise * observed)
        problem = InverseProblem(y, physics, sigma if self.level is None else self._scheduled(self.level, x))
        return with_photon_noise(problem, clean, self.options.photons, rng) if self.options.photons else problem

    def _scheduled(self, sigma: Any, x: Tensor) -> Tensor:
        return _each(sigma, len(x)) if isinstance(sigma, Tensor) else x.new_full((len(x),), sigma)


def _each(values: Tensor, count: int) -> Tensor:
    """One value for each of `count` planes, from one for each image or one for all."""
    return values.reshape(-1, 1).expand(-1, count // values.numel()).flatten()


def with_channels(image: Tensor, channels: int | None) -> Tensor:
    """A gray or RGB picture as gray, as complex with no phase, or as RGB."""
    if channels in (None, image.shape[1]):
        return image
    gray = sum(weight * plane for weight, plane in zip(LUMA, image.expand(-1, 3, -1, -1).split(1, 1), strict=True))
    assert isinstance(gray, Tensor)
    return torch.cat([gray, torch.zeros_like(gray)], 1) if channels == 2 else gray.repeat(1, channels or 1, 1, 1)


class Undegraded(Degradation):
    """Plug-and-play (section 5.2): the image goes in as it is, though the network is still told a noise level."""

    def __call__(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> InverseProblem:
        told = next(level for level in (self.level, self.noise, sum(self.options.noise) / 2) if level is not None)
        return InverseProblem(x, Identity(), self._scheduled(told, x))


class Measured(Degradation):
    """Conditioning on the measurement (section 5.4): H is the problem's own operator. The noise is the prior's."""

    def __init__(self, options: MeasuredOptions, physics: Physics | None = None, gray: bool = False) -> None:
        super().__init__(options)
        self.physics, self.gray = physics, gray

    def noise_level(self, rng: Rng) -> Tensor:
        return super().noise_level(rng) / noise_in_rgb(1, self.gray)

    def _scheduled(self, sigma: Any, x: Tensor) -> Tensor:
        return super()._scheduled(sigma, x) / noise_in_rgb(1, self.gray)

    def operator(self, x: Tensor, rng: Rng) -> Physics:
        if self.physics is None:
            raise FireTrainError(
                "This prior degrades with a problem's operator: call prior.conditioned(problem) first."
            )
        return self.physics
