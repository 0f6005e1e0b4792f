"""ShaRP and DRP: the baselines that scale a restoration prior's residual by H^T H."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.rng import Rng
from fire_train.solvers.fire import Step
from fire_train.solvers.linear import conjugate_gradients


def _normal(drawn: InverseProblem, factor: int, x: Tensor) -> Tensor:
    """H^T H x. An image that a reduction does not divide is extended with zeros, which keeps this symmetric."""
    height, width = x.shape[-2:]
    padded = functional.pad(x, (0, -width % factor, 0, -height % factor))
    return drawn.physics.A_adjoint(drawn.physics.A(padded))[..., :height, :width]


@torch.no_grad()
def sharp(
    problem: InverseProblem,
    priors: Sequence[Prior],
    *,
    step: float,
    tau: float,
    gammas: Sequence[float],
    iterations: int,
    rng: Rng,
) -> Iterator[Step]:
    """Hu et al., arXiv 2410.02057: stochastic gradient descent, with a new H at each iteration."""
    x, physics = problem.start(), problem.physics
    priors = [prior.facing(problem) for prior in priors]
    for k in range(iterations):
        gradient = physics.A_adjoint(physics.A(x) - problem.y)
        for n, (prior, gamma) in enumerate(zip(priors, gammas, strict=True)):
            drawn, restored = prior.draw(x, rng.split(k, n))
            gradient = gradient + tau * gamma * _normal(drawn, prior.degradation.options.downscale, x - restored)
        x = x - step * gradient
        yield Step(x, x)


@torch.no_grad()
def drp(
    problem: InverseProblem,
    priors: Sequence[Prior],
    *,
    mu: float,
    gammas: Sequence[float],
    stages: Sequence[int],
    cg_iterations: int,
    rng: Rng,
) -> Iterator[Step]:
    """Hu et al., ICLR 2024: each prior in turn, for its stage's iterations. The priors should add no noise."""
    x, physics = problem.start(), problem.physics
    priors = [prior.facing(problem) for prior in priors]
    measured = physics.A_adjoint(problem.y)
    for n, (prior, gamma, iterations) in enumerate(zip(priors, gammas, stages, strict=True)):
        factor = prior.degradation.options.downscale
        for k in range(iterations):
            drawn, restored = prior.draw(x, rng.split(k, n))
            z = x - gamma * (x - restored)

            def system(v: Tensor, drawn: InverseProblem = drawn, factor: int = factor) -> Tensor:
                return physics.A_adjoint(physics.A(v)) + mu * _normal(drawn, factor, v)

            x = conjugate_gradients(system, measured + mu * _normal(drawn, factor, z), z, cg_iterations)
            yield Step(x, z)
