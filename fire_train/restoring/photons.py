"""Photon noise is even in the square root of the light, so that is the image which the prior is shown.

Bright details are then sharpened as much as their larger signal allows, and no light is negative.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fire_train.degradations.photons import photon_weights, total_noise
from fire_train.linear import conjugate_gradients
from fire_train.physics import Physics
from fire_train.problem import InverseProblem

SCORING_STEPS, ITERATIONS, TOLERANCE = 3, 12, 0.03
ANSCOMBE = 3 / 8  # photons, which keep the root's noise even down to a count of 0


@dataclass(frozen=True)
class Light:
    """The value v stands for `photons` v photons, and has the Gaussian noise `read` beside theirs.

    This is for any solver: it weights each value by its variance.
    """

    photons: float
    read: float

    @property
    def noise(self) -> float:
        return total_noise(self.read, self.photons)

    def posed(self, problem: InverseProblem) -> InverseProblem:
        weights, others = partial(photon_weights, photons=self.photons, noise=self.read), _weights_of(problem)
        return replace(problem, weights=lambda expected: others(expected) * weights(expected, sigma=self.noise))

    def image(self, solution: Tensor) -> Tensor:
        return solution


class RootOfLight(Light):
    """For a solver that meets the operator only in its data step. The solution is the root, less that of black."""

    @property
    def noise(self) -> float:
        return 0.5 / math.sqrt(self.photons)

    @property
    def black(self) -> float:
        return math.sqrt(self.read**2 * self.photons + ANSCOMBE / self.photons)

    def root(self, x: Tensor) -> Tensor:
        return (x + self.black**2).clamp_min(self.black**2 / 4).sqrt()

    def posed(self, problem: InverseProblem) -> InverseProblem:
        physics = _OfRoots(problem.physics, self, _weights_of(problem))
        return InverseProblem(problem.y, physics, problem.sigma, self.root(problem.start()) - self.black)

    def image(self, solution: Tensor) -> Tensor:
        return (solution + self.black).clamp_min(0).square() - self.black**2


def _weights_of(problem: InverseProblem) -> Callable[[Tensor], Tensor]:
    return problem.weights if callable(problem.weights) else torch.ones_like


class _OfRoots(Physics):
    def __init__(self, linear: Physics, light: RootOfLight, weights: Callable[[Tensor], Tensor]) -> None:
        self.linear, self.light, self.weights = linear, light, weights

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        """Fisher scoring on the Poisson likelihood. Each linear step is much like the plain one, which guides it."""
        linear, black = self.linear, self.light.black
        plain = partial(linear.damped, gamma=gamma)

        def system(root: Tensor, weights: Tensor, step: Tensor) -> Tensor:
            return step + root * linear.A_adjoint(weights * linear.A(root * step))

        root = (z + black).clamp_min(black / 2)
        for _ in range(SCORING_STEPS):
            expected = linear.A(root.square() - black**2)
            weights = gamma * self.weights(expected) / self.light.root(expected).square()
            pull = z + black - root + root * linear.A_adjoint(weights * (y - expected)) / 2
            step = conjugate_gradients(partial(system, root, weights), pull, ITERATIONS, plain, TOLERANCE)
            root = (root + step).clamp(root / 2, 2 * root).clamp_min(black / 2)
        return root - black
