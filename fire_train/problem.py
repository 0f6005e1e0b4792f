"""A measurement with the operator that made it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fire_train.physics import Mask, Physics, Weights, is_a, iterative_prox, mask_of

INVERSE_SPREAD = 0.1  # how far `inverse` expects the image to lie from `start`. Trained bundles depend on it.
LEAST_NOISE = 0.002
DIVERGED_DISTANCE = 1.0  # root mean square, from [0, 1]: clamping would make such a result look plausible


def noise_in_rgb(sigma: Any, gray: bool) -> Any:
    """A gray image is copied into three channels, so the network is told a noise level sqrt(3) times as high."""
    return sigma * math.sqrt(3) if gray else sigma


def has_diverged(x: Tensor) -> Tensor:
    """Whether each image has diverged. NaN and infinity count as diverged."""
    return ~((x - x.clamp(0, 1)).square().mean((1, 2, 3)) <= DIVERGED_DISTANCE**2)


@dataclass(frozen=True)
class InverseProblem:
    """y = Ax + e, for a batch. It never holds the truth x.

    `physics` is one of `fire_train.physics` or any linear physics of deepinv. `sigma` is the standard deviation of
    e, as one number or one per sample. `x0` replaces the usual start. `weights` is for noise that differs from value
    to value: sigma^2 over each value's variance, or a function that finds this from the expected measurement.
    """

    y: Tensor
    physics: Any
    sigma: Tensor | float = 0.0
    x0: Tensor | None = None
    weights: Weights = None

    def prox(self, u: Tensor, lam: Tensor | float, guess: Tensor | None = None) -> Tensor:
        """The proximal step of lam f, where f(x) = |Ax - y|^2 / 2, weighted if there are weights.

        A `guess` at the change from `u` helps where there is no closed form.
        """
        # deepinv's own iterations would tie a batch together.
        iterative = self.physics.prox_l2.__qualname__ in ("Physics.prox_l2", "LinearPhysics.prox_l2")
        if iterative or self.weights is not None:
            return iterative_prox(self.physics, u, self.y, lam, self.weights, guess)
        return self.physics.prox_l2(u, self.y, lam)

    def start(self) -> Tensor:
        """x0: A^T y, the pseudo-inverse where y is smaller than the image, or the masked image filled."""
        if self.x0 is not None:
            return self.x0
        if isinstance(self.physics, Physics):
            return self.physics.estimate(self.y)
        if (observed := mask_of(self.physics)) is not None:
            return Mask(observed.expand_as(self.y)).estimate(self.y)
        if is_a(self.physics, "Tomography"):
            return self.physics.fbp(self.y)
        x = self.physics.A_adjoint(self.y)
        return x if x.shape == self.y.shape else self.physics.A_dagger(self.y)

    def inverse(self) -> Tensor:
        """A linear estimate of x that undoes A as far as the noise allows: Wiener's, around `start`."""
        lam = (INVERSE_SPREAD / self.noise_levels().clamp_min(LEAST_NOISE)).square()
        return self.prox(self.start(), lam.view(-1, 1, 1, 1))

    def noise_levels(self) -> Tensor:
        """For each sample, the noise that an RGB network should be told."""
        return noise_in_rgb(self.y.new_zeros(len(self.y)) + self.sigma, gray=self.y.shape[1] != 3)

    def highest_noise(self) -> float:
        return float(torch.as_tensor(self.sigma).max())

    @property
    def reduces(self) -> bool:
        """Whether y has fewer rows and columns than the image."""
        return any(getattr(part, "factor", 1) > 1 for part in getattr(self.physics, "parts", [self.physics]))

    def as_image(self, like: Tensor) -> Tensor:
        """The measurement at the size of `like`, for showing and scoring. The start stands in where y is no picture."""
        known = getattr(self.physics, "gives_pictures", None) or is_a(self.physics, "Blur", "BlurFFT", "Inpainting")
        image = self.y if known and not self.reduces and self.y.shape == like.shape else self.start()
        return image[..., : like.shape[-2], : like.shape[-1]]
