"""The network, once, on the measurement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

from fire_train.config.degradations import DegradationOptions, check_pair
from fire_train.config.problems import check_grid
from fire_train.config.solvers import SolverOptions
from fire_train.registry import SOLVERS
from fire_train.solvers import Step

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class DirectOptions(SolverOptions):
    networks: ClassVar[tuple[int, int]] = (1, 1)
    meaning: ClassVar[str] = "one pass of the network"

    name: str = "direct"

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        network, trained = priors[0].restorer.options, priors[0].degradation.options
        check_pair(network, measured)
        check_grid(network, trained, measured)


@SOLVERS.register(DirectOptions)
def direct(problem: InverseProblem, priors: Sequence[Prior], *, rng: Rng) -> Iterator[Step]:
    x = priors[0].restorer(problem)
    yield Step(x, x)
