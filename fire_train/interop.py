"""This package's problems and priors in the forms that deepinv takes."""

from typing import Any

from deepinv.models import Denoiser
from deepinv.physics import LinearPhysics
from torch import Tensor

from fire_train.networks.restorer import Restorer
from fire_train.physics import Identity
from fire_train.problem import InverseProblem


class RestorerDenoiser(Denoiser):
    """A network that is told the noise level, or needs nothing beside the image."""

    def __init__(self, restorer: Restorer) -> None:
        super().__init__()
        self.restorer = restorer

    def forward(self, x: Tensor, sigma: Tensor | float | None = None, **unused: Any) -> Tensor:
        level = sigma.to(x).reshape(-1) if isinstance(sigma, Tensor) else sigma or 0.0
        return self.restorer(InverseProblem(x, Identity(), level))


def as_physics(problem: InverseProblem) -> LinearPhysics:
    physics = LinearPhysics(lambda x, **unused: problem.physics.A(x), lambda y, **unused: problem.physics.A_adjoint(y))
    physics.prox_l2 = lambda z, y, gamma, **unused: problem.prox(z, gamma)
    return physics
