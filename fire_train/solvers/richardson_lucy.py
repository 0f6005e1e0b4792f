"""Richardson-Lucy: expectation maximisation for photon counts, stopped early."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.solvers import Iterations
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step
from fire_train.solvers.wiener import LinearOptions

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


TINY = 1e-6


class RichardsonLucyOptions(LinearOptions):
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"iterations": (1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 100, 200)}

    name: str = "richardson_lucy"
    iterations: Iterations = Field(20, description="number of iterations; more give a sharper and noisier image")

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        super().check_use(priors, measured)
        if measured.channels == 2:
            raise FireTrainError("solver=richardson_lucy is for amounts of light, so it cannot give a complex image.")


@SOLVERS.register(RichardsonLucyOptions)
def richardson_lucy(problem: InverseProblem, priors: Sequence[Prior], *, iterations: int, rng: Rng) -> Iterator[Step]:
    """It starts from an even gray, as scikit-image's does. Pixels that no measurement sees keep the solvers' start."""
    import torch

    physics, y, start = problem.physics, problem.y.clamp_min(0), problem.start()
    sensitivity, x = physics.A_adjoint(torch.ones_like(y)), torch.full_like(start, 0.5)
    for _ in range(iterations):
        updated = x * physics.A_adjoint(y / physics.A(x).clamp_min(TINY)) / sensitivity
        x = torch.where(sensitivity > TINY, updated.clamp_min(0), start)
        yield Step(x, x)
