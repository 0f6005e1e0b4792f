"""DRP (Hu et al., ICLR 2024): a prior's step, then a data step in the metric of H^T H."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.fields import Many
from fire_train.config.schedules import Scheduled, per_iteration
from fire_train.config.solvers import Gamma, Iterations, Positive
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step
from fire_train.solvers.sharp import ScaledOptions, normal

if TYPE_CHECKING:
    from torch import Tensor

    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class DrpOptions(ScaledOptions):
    learned: ClassVar[tuple[str, ...]] = ("mu", "gamma", "degradation")
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"mu": (0.005, 0.04, 0.3), "gamma": (0.1, 0.5)}
    noise_powers: ClassVar[Mapping[str, float]] = {"mu": 2}
    shares_gamma: ClassVar[bool] = False

    name: str = "drp"
    gamma: Scheduled[Gamma] = Field(0.1, description="step of each prior")
    mu: Scheduled[Positive] = Field(0.04, description="weight of the prior")
    iterations: Iterations = Field(30, description="number of iterations with each prior")
    stages: Many[Iterations] | None = Field(None, description="the iterations with each prior in turn, if they differ")
    cg_iterations: Iterations = Field(3, description="steps of conjugate gradients in each iteration")

    def with_typed(self, typed: dict[str, Any], others: Sequence[Any] = ()) -> Self:
        return super().with_typed({**typed, "stages": None} if "iterations" in typed else typed, others)

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        super().check_use(priors, measured)
        if self.stages and len(self.stages) != len(priors):
            raise FireTrainError(f"solver.stages needs one number for each of the {len(priors)} priors.")


@SOLVERS.register(DrpOptions)
def drp(
    problem: InverseProblem,
    priors: Sequence[Prior],
    *,
    mu: Sequence[Any],
    gammas: Sequence[Sequence[Any]],
    iterations: int,
    stages: Sequence[int] | None,
    cg_iterations: int,
    rng: Rng,
) -> Iterator[Step]:
    """Each prior in turn, with its operator H and none of its noise."""
    from fire_train.linear import conjugate_gradients

    x, physics = problem.start(), problem.physics
    measured = physics.A_adjoint(problem.y)
    for n, (prior, gamma, count) in enumerate(zip(priors, gammas, stages or [iterations] * len(priors), strict=True)):
        factor = prior.degradation.options.downscale
        if prior.degradation.options.photons:
            prior = prior.narrowed(photons=None).scheduled(prior.schedule)
        terms = prior.through(problem, count, noise=0.0)
        for k, (term, step, weight) in enumerate(
            zip(terms, *(per_iteration(v, count) for v in (gamma, mu)), strict=True)
        ):
            drawn, restored = term.draw(x, rng.split(k, n))
            z = x - step * (x - restored)

            def system(v: Tensor, drawn: InverseProblem = drawn, factor: int = factor, weight: Any = weight) -> Tensor:
                return physics.A_adjoint(physics.A(v)) + weight * normal(drawn, factor, v)

            x = conjugate_gradients(system, measured + weight * normal(drawn, factor, z), cg_iterations, start=z)
            yield Step(x, z)
