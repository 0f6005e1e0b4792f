"""DPIR and DiffPIR: deepinv's, with a prior whose network is told the noise level."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fire_train.physics import Physics
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.rng import Rng, derive
from fire_train.solvers.fire import Step

LEAST_NOISE = 1e-3  # both schedules give NaN at noise 0


class _Denoiser(nn.Module):
    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.restorer = prior.restorer

    def forward(self, x: Tensor, sigma: Tensor | float, **unused: Any) -> Tensor:
        return self.restorer(InverseProblem(x, Physics(), sigma))


def _as_deepinv(problem: InverseProblem, data_weight: float = 1) -> Any:
    from deepinv.physics import LinearPhysics

    physics = LinearPhysics(lambda x, **unused: problem.physics.A(x), lambda y, **unused: problem.physics.A_adjoint(y))
    physics.prox_l2 = lambda z, y, gamma, **unused: problem.physics.prox_l2(z, y, data_weight * gamma)
    return physics


def _noise(problem: InverseProblem) -> float:
    return max(float(torch.as_tensor(problem.sigma).max()), LEAST_NOISE)


@torch.no_grad()
def dpir(problem: InverseProblem, prior: Prior, *, data_weight: float = 1) -> Iterator[Step]:
    """Zhang et al., TPAMI 2021. `data_weight` multiplies the weight of its data term. Only the result is yielded."""
    from deepinv.optim import DPIR

    solver = DPIR(sigma=_noise(problem), denoiser=_Denoiser(prior), device=problem.y.device)
    x0 = problem.start()
    x = solver(problem.y, _as_deepinv(problem, data_weight), init=(x0, x0))
    yield Step(x, x)


@torch.no_grad()
def diffpir(
    problem: InverseProblem, prior: Prior, *, lam: float, zeta: float, iterations: int, rng: Rng
) -> Iterator[Step]:
    """Zhu et al., CVPR Workshops 2023. It draws from torch's generator, so a result is fixed only for one image at a
    time on one kind of device. Only the result is yielded."""
    from deepinv.optim import L2
    from deepinv.sampling import DiffPIR

    device = problem.y.device
    solver = DiffPIR(_Denoiser(prior), L2(), _noise(problem), iterations, zeta, lam, device=device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(derive(rng.salt, *rng.host_keys.tolist()))
        x = solver(problem.y, _as_deepinv(problem), x_init=problem.start())
    yield Step(x, x)
