"""ShaRP (Hu et al., arXiv 2410.02057): gradient descent with a prior's residual scaled by H^T H."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.schedules import Scheduled
from fire_train.config.solvers import DegradingOptions, Iterations, Positive, SolverOptions
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step
from fire_train.solvers.fire import STARTS

if TYPE_CHECKING:
    from torch import Tensor

    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class ScaledOptions(DegradingOptions):
    """For the solvers that apply H^T H, where H is the prior's degradation."""

    @classmethod
    def untuned(cls, recipe: SolverOptions | None, ratio: float) -> Self:
        """The authors' settings at any noise, with the degradation that the recipe gives FiRe."""
        return cls.check({"degradation": recipe.degradation.changes if isinstance(recipe, DegradingOptions) else {}})

    @classmethod
    def starts(cls, prior: Prior | None, noise: float) -> Iterator[dict[str, Any]]:
        assert prior is not None
        trained = prior.degradation.options
        most = max(part.noise[1] for part in (trained, *trained.leaves()))
        for strength, added, _, _ in STARTS:
            schedule = {"strength": strength, "noise": added * most}
            for part in (part for part in trained.leaves() if part.linear):
                yield {"iterations": 30, "degradation": {**part.strongest(), "name": part.name, "schedule": schedule}}

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        parts = (part for options in (*(p.degradation.options for p in priors), measured) for part in options.leaves())
        if nonlinear := [part.name for part in parts if not part.linear]:
            raise FireTrainError(
                f"solver={self.name} needs H^T H, so it cannot use {nonlinear[0]}, which is not linear."
            )


class SharpOptions(ScaledOptions):
    learned: ClassVar[tuple[str, ...]] = ("step", "tau", "gamma", "degradation")
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"tau": (0.005, 0.02, 0.1, 0.4)}
    noise_powers: ClassVar[Mapping[str, float]] = {"tau": 2}

    name: str = "sharp"
    step: Scheduled[Positive] = Field(1.0, description="step size")
    tau: Scheduled[Positive] = Field(0.1, description="weight of the prior")
    iterations: Iterations = Field(200, description="number of iterations")


def normal(drawn: InverseProblem, factor: int, x: Tensor) -> Tensor:
    """H^T H x. An image that downsampling does not divide is extended with zeros, which keeps this symmetric."""
    from torch.nn import functional

    height, width = x.shape[-2:]
    padded = functional.pad(x, (0, -width % factor, 0, -height % factor))
    planes = padded if len(padded) == len(drawn.y) else padded.flatten(0, 1)[:, None]
    return drawn.physics.A_adjoint(drawn.physics.A(planes)).reshape(padded.shape)[..., :height, :width]


@SOLVERS.register(SharpOptions)
def sharp(
    problem: InverseProblem,
    priors: Sequence[Prior],
    *,
    step: Sequence[Any],
    tau: Sequence[Any],
    gammas: Sequence[Sequence[Any]],
    iterations: int,
    rng: Rng,
) -> Iterator[Step]:
    """Stochastic gradient descent, with a new H at each iteration."""
    x, physics = problem.start(), problem.physics
    terms = [prior.through(problem, iterations) for prior in priors]
    for k in range(iterations):
        gradient = physics.A_adjoint(physics.A(x) - problem.y)
        for n, (term, gamma) in enumerate(zip(terms, gammas, strict=True)):
            drawn, restored = term[k].draw(x, rng.split(k, n))
            gradient = gradient + tau[k] * gamma[k] * normal(drawn, term[k].degradation.options.downscale, x - restored)
        x = x - step[k] * gradient
        yield Step(x, x)
