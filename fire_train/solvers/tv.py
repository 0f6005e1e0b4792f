"""Total variation (Rudin, Osher and Fatemi 1992), by the primal-dual algorithm of Chambolle and Pock (2011)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from fire_train.config.solvers import Iterations, Positive, SolverOptions
from fire_train.registry import SOLVERS
from fire_train.solvers import Step

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class TvOptions(SolverOptions):
    learned: ClassVar[tuple[str, ...]] = ("weight", "step")
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"weight": (1e-5, 1e-4, 5e-4, 2e-3, 1e-2, 5e-2)}
    noise_powers: ClassVar[Mapping[str, float]] = {"weight": 1.5}

    name: str = "tv"
    weight: Positive = Field(0.002, description="weight of the total variation")
    step: Positive = Field(0.03, description="step size, which changes only how fast it converges")
    iterations: Iterations = Field(50, description="number of iterations")


@SOLVERS.register(TvOptions)
def tv(
    problem: InverseProblem, priors: Sequence[Prior], *, weight: Any, step: Any, iterations: int, rng: Rng
) -> Iterator[Step]:
    """Minimises |Ax - y|^2 / 2 + weight TV(x). The channels share their edges, as in the vectorial form.

    The libraries have it for denoising alone, and calling that at each iteration would be far slower.
    """
    from torch.nn.functional import pad

    x = ahead = problem.start()
    change = None
    down, across = (x.new_zeros(x.shape) for _ in range(2))
    for _ in range(iterations):
        down = down + pad(ahead.diff(dim=2), (0, 0, 0, 1)) / (8 * step)
        across = across + pad(ahead.diff(dim=3), (0, 1)) / (8 * step)
        shrink = (down.square() + across.square()).sum(1, keepdim=True).clamp_min(1).rsqrt()
        down, across = down * shrink, across * shrink
        u = x + step * (pad(down, (0, 0, 1, 0)).diff(dim=2) + pad(across, (1, 0)).diff(dim=3))
        last, x = x, problem.prox(u, step / weight, guess=change)
        ahead, change = 2 * x - last, (x - u).detach()
        yield Step(x, u)
