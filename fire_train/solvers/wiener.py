"""Wiener's filter with a Laplacian, as scikit-image and deepinv have it for a blur, on any linear operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.solvers import Positive, SolverOptions
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step

if TYPE_CHECKING:
    from torch import Tensor

    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class LinearOptions(SolverOptions):
    """For the solvers that apply A^T."""

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        if nonlinear := [part.name for part in measured.leaves() if not part.linear]:
            raise FireTrainError(f"solver={self.name} needs a linear operator, which {nonlinear[0]} is not.")


class WienerOptions(LinearOptions):
    learned: ClassVar[tuple[str, ...]] = ("balance",)
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"balance": (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1)}
    noise_powers: ClassVar[Mapping[str, float]] = {"balance": 2}

    name: str = "wiener"
    balance: Positive = Field(0.003, description="weight of smoothness against the data")


@SOLVERS.register(WienerOptions)
def wiener(problem: InverseProblem, priors: Sequence[Prior], *, balance: Any, rng: Rng) -> Iterator[Step]:
    """The x that minimises |Ax - y|^2 + balance |Lx|^2, where L is the Laplacian. For a blur it takes one step."""
    from torch.fft import irfft2, rfft2

    from fire_train.linear import solve_linear
    from fire_train.physics import Convolution

    physics, start = problem.physics, problem.start()
    size = start.shape[-2:]
    stencil = start.new_tensor([[[0, -1, 0], [-1, 4, -1], [0, -1, 0]]])
    roughness = balance * Convolution(stencil, size).spectrum.abs().square()
    # For the preconditioner: how much of each frequency A^T A lets through.
    passed = physics.spectrum.abs().square() / physics.factor**2 if isinstance(physics, Convolution) else 0.5

    def system(x: Tensor) -> Tensor:
        return physics.A_adjoint(physics.A(x)) + irfft2(rfft2(x) * roughness, s=size)

    residual = physics.A_adjoint(problem.y) - system(start)
    x = start + solve_linear(system, residual, lambda r: irfft2(rfft2(r) / (passed + roughness), s=size))
    yield Step(x, x)
