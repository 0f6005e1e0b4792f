"""FiRe-HQS: Algorithm 1 of Terris, Kamilov and Moreau, CVPR 2025."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fire_train.degradations import Measured
from fire_train.errors import FireTrainError
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.rng import Rng

DIVERGED_DISTANCE = 1.0  # root mean square, from [0, 1]: clamping would make such a result look plausible


class Step(NamedTuple):
    x: Tensor
    """After the data step."""
    u: Tensor
    """After the priors' step."""


@torch.no_grad()
def fire_hqs(
    problem: InverseProblem,
    priors: Sequence[Prior],
    *,
    lam: float,
    gammas: Sequence[float],
    iterations: int,
    average: bool = False,
    shift: bool = False,
    rng: Rng | torch.Generator | None = None,
    x0: Tensor | None = None,
) -> Iterator[Step]:
    """Yield every iterate. With no priors, this is the identity prior.

    `average` and `shift` are the two ways in which the authors' published loop differs from Algorithm 1.
    """
    if len(gammas) != len(priors):
        raise FireTrainError(f"Give one gamma for each prior: there are {len(gammas)} for {len(priors)}.")
    x, priors = problem.start() if x0 is None else x0, [prior.facing(problem) for prior in priors]
    rng, mean, first_averaged = Rng.for_batch(rng, x), x, iterations - iterations // 2
    for k in range(iterations):
        offset = _offset(x, rng.split("shift", k)) if shift and k < iterations - 1 else None
        u = x
        for n, (prior, gamma) in enumerate(zip(priors, gammas, strict=True)):
            u = u - gamma * (x - _shifted(prior, x, rng.split(k, n), offset))  # lines 5, 6 and 8
        x = problem.prox(u, lam)  # line 9
        if average and k >= first_averaged:
            x = mean = mean.lerp(x, 1 / (k - first_averaged + 1))
        yield Step(x, u)


def has_diverged(x: Tensor) -> Tensor:
    """For each image. One that is not finite has."""
    return ~((x - x.clamp(0, 1)).square().mean((1, 2, 3)) <= DIVERGED_DISTANCE**2)


def _offset(x: Tensor, rng: Rng) -> tuple[int, int]:
    """Up to a tenth of the size. It is the same for all images, so that the host can draw it."""
    draw, (rows, columns) = random.Random(rng.salt), (side // 10 for side in x.shape[-2:])
    return draw.randint(-rows, rows), draw.randint(-columns, columns)


def _shifted(prior: Prior, x: Tensor, rng: Rng, offset: tuple[int, int] | None) -> Tensor:
    if offset is None or isinstance(prior.degradation, Measured):  # the problem's own mask must stay on its pixels
        return prior(x, rng)
    return prior(x.roll(offset, (-2, -1)), rng).roll((-offset[0], -offset[1]), (-2, -1))
