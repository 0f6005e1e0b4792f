"""No solver: the linear estimate from which the others start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

from fire_train.config.solvers import SolverOptions
from fire_train.registry import SOLVERS
from fire_train.solvers import Step

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class NoneOptions(SolverOptions):
    meaning: ClassVar[str] = "the solvers' starting image"

    name: str = "none"


@SOLVERS.register(NoneOptions)
def none(problem: InverseProblem, priors: Sequence[Prior], *, rng: Rng) -> Iterator[Step]:
    x = problem.start()
    yield Step(x, x)
