"""A measurement with the operator that made it."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fire_train.physics import Mask, Physics, mask_of

INVERSE_SPREAD = 0.1  # how far `inverse` expects the image to lie from `start`. Trained bundles depend on it.
LEAST_NOISE = 0.002


def noise_in_rgb(sigma: Any, gray: bool) -> Any:
    """Three channels of a gray image repeat one noise, which hides as much as independent noise of this level."""
    return sigma * math.sqrt(3) if gray else sigma


@dataclass(frozen=True)
class InverseProblem:
    """y = Ax + e, for a batch. It never holds the truth x.

    `physics` is one of `fire_train.physics` or any linear physics of deepinv. `sigma` is the standard deviation of
    e, as one number or one per sample. `x0` replaces the usual start.
    """

    y: Tensor
    physics: Any
    sigma: Tensor | float = 0.0
    x0: Tensor | None = None

    def prox(self, u: Tensor, lam: Tensor | float) -> Tensor:
        """The proximal step of lam f, where f(x) = |Ax - y|^2 / 2."""
        return self.physics.prox_l2(u, self.y, lam)

    def start(self) -> Tensor:
        """x0: A^T y, the pseudo-inverse where y is smaller than the image, or the masked image filled."""
        if self.x0 is not None:
            return self.x0
        if isinstance(self.physics, Physics):
            return self.physics.estimate(self.y)
        if (observed := mask_of(self.physics)) is not None:
            return Mask(observed.expand_as(self.y)).estimate(self.y)
        x = self.physics.A_adjoint(self.y)
        return x if x.shape == self.y.shape else self.physics.A_dagger(self.y)

    def inverse(self) -> Tensor:
        """A linear estimate of x that undoes A as far as the noise allows: Wiener's, around `start`."""
        lam = (INVERSE_SPREAD / self.noise_levels().clamp_min(LEAST_NOISE)).square()
        return self.prox(self.start(), lam.view(-1, 1, 1, 1))

    def noise_levels(self) -> Tensor:
        """For each sample, the noise that an RGB network should be told."""
        return noise_in_rgb(self.y.new_zeros(len(self.y)) + self.sigma, gray=self.y.shape[1] == 1)

    @property
    def reduces(self) -> bool:
        """Whether y has fewer rows and columns than the image."""
        return any(getattr(part, "factor", 1) > 1 for part in getattr(self.physics, "parts", [self.physics]))

    def as_image(self, like: Tensor) -> Tensor:
        """The measurement at the size of `like`, for showing and scoring."""
        image = self.start() if self.reduces else self.y
        return image[..., : like.shape[-2], : like.shape[-1]]
