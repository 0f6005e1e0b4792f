"""DiffPIR (Zhu et al., CVPR Workshops 2023): deepinv's, with a prior whose network is told the noise level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.solvers import Iterations, Positive
from fire_train.registry import SOLVERS
from fire_train.solvers import Step
from fire_train.solvers.dpir import LEAST_NOISE, DenoisingOptions

if TYPE_CHECKING:
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


class DiffpirOptions(DenoisingOptions):
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {
        "lam": (0.5, 1.5, 3, 7, 15, 40, 100),
        "zeta": (0.05, 0.3, 0.6, 1),
    }
    batches: ClassVar[bool] = False

    name: str = "diffpir"
    lam: Positive = Field(7.0, description="DiffPIR's lambda, the weight of the prior")
    zeta: float = Field(0.3, ge=0, le=1, description="share of fresh noise")
    iterations: Iterations = Field(20, description="number of iterations")

    def check_use(self, priors: Sequence[Prior], measured: DegradationOptions) -> None:
        super().check_use(priors, measured)
        import_module("deepinv")  # it takes seconds, which must not count as the first image's time


@SOLVERS.register(DiffpirOptions)
def diffpir(
    problem: InverseProblem, priors: Sequence[Prior], *, lam: float, zeta: float, iterations: int, rng: Rng
) -> Iterator[Step]:
    """It draws from torch's generator, so a result is fixed only on one kind of device. Only the result is yielded."""
    import torch
    from deepinv.optim import L2
    from deepinv.sampling import DiffPIR

    from fire_train.interop import as_physics
    from fire_train.rng import derive

    device, noise = problem.y.device, max(problem.highest_noise(), LEAST_NOISE)
    solver = DiffPIR(priors[0].as_denoiser(), L2(), noise, iterations, zeta, lam, device=device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(derive(rng.salt, *rng.host_keys.tolist()))
        x = solver(problem.y, as_physics(problem), x_init=problem.start())
    yield Step(x, x)
