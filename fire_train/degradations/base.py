"""What all degradations share: y = Hx + w."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fire_train.config.degradations import DegradationOptions, MeasuredOptions, NoiseOptions
from fire_train.errors import FireTrainError
from fire_train.physics import Physics, mask_of
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng


@DEGRADATIONS.register(NoiseOptions)
class Degradation:
    """Gaussian noise alone. A subclass says how H is drawn, in `operator`."""

    def __init__(self, options: DegradationOptions) -> None:
        self.options: Any = options

    def operator(self, x: Tensor, rng: Rng) -> Physics:
        """Draw H for each image of `x`, from `rng` alone."""
        return Physics()

    def noise_level(self, rng: Rng) -> Tensor:
        return rng.split("sigma").between(self.options.noise)

    def __call__(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> InverseProblem:
        """An image that the reduction does not divide is first extended to the right and below."""
        if x.ndim != 4:
            raise FireTrainError(f"Expected a batch of images, of shape (N, C, H, W), but got {tuple(x.shape)}.")
        rng = Rng.for_batch(rng, x)
        below, right = (-side % self.options.downscale for side in x.shape[-2:])
        with torch.autocast(x.device.type, enabled=False):
            x = functional.pad(x.float(), (0, right, 0, below), "replicate") if below or right else x.float()
            physics, sigma = self.operator(x, rng), self.noise_level(rng)
            y = physics.A(x)
        if any(part.noise[1] for part in (self.options, *self.options.leaves())):
            noise = rng.split("noise").normal(*y.shape[1:]).mul_(sigma.view(-1, 1, 1, 1))
            y = y + (noise if (observed := mask_of(physics)) is None else noise * observed)
        return InverseProblem(y, physics, sigma)


class Undegraded(Degradation):
    """Plug-and-play (section 5.2): the image goes in as it is, though the network is still told a noise level."""

    def __call__(self, x: Tensor, rng: Rng | torch.Generator | None = None) -> InverseProblem:
        return InverseProblem(x, Physics(), sum(self.options.noise) / 2)


class Measured(Degradation):
    """Conditioning on the measurement (section 5.4): H is the problem's own operator. The noise is the prior's."""

    def __init__(self, options: MeasuredOptions, physics: Physics | None = None, gray: bool = False) -> None:
        super().__init__(options)
        self.physics, self.gray = physics, gray

    def noise_level(self, rng: Rng) -> Tensor:
        return super().noise_level(rng) / noise_in_rgb(1, self.gray)

    def operator(self, x: Tensor, rng: Rng) -> Physics:
        if self.physics is None:
            raise FireTrainError(
                "This prior degrades with a problem's operator: call prior.conditioned(problem) first."
            )
        return self.physics
