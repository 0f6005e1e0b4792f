"""Photon noise is even in the square root of the light, so that is the image which the prior is shown.

Bright details are then sharpened as much as their larger signal allows, and no light is negative.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fire_train.degradations.photons import photon_weights
from fire_train.linear import conjugate_gradients
from fire_train.physics import Physics
from fire_train.problem import InverseProblem

NEWTON_STEPS, ITERATIONS, TOLERANCE = 3, 12, 0.03


@dataclass(frozen=True)
class Light:
    """The value v stands for `photons` (v - `dark`) photons, and has the Gaussian noise `read` beside theirs."""

    photons: float
    dark: float
    read: float
    roots: bool = True

    @property
    def noise_of_root(self) -> float:
        return 0.5 / self.photons**0.5

    @property
    def offset(self) -> float:
        """Added to a value, it makes the variance that value over `photons`. Anscombe's 3/8 keeps it above zero."""
        return self.read**2 * self.photons + 0.375 / self.photons - self.dark

    def posed(self, problem):
        return self.in_roots(problem) if self.roots else self.weighted(problem)

    def image(self, x):
        return self.from_roots(x) if self.roots else x

    def in_roots(self, problem: InverseProblem) -> InverseProblem:
        """The same problem, for the root of the image. Its weights say which values were seen."""
        physics = _OfRoots(problem.physics, self, problem.weights)
        return InverseProblem(problem.y, physics, problem.sigma, physics.root(problem.start()))

    def from_roots(self, root: Tensor) -> Tensor:
        return root.clamp_min(0).square() - self.offset

    def weighted(self, problem: InverseProblem) -> InverseProblem:
        """For a solver that needs a linear operator."""
        weights = partial(photon_weights, photons=self.photons, noise=self.read, sigma=problem.sigma)
        seen = problem.weights or (lambda _: 1)
        return replace(problem, weights=lambda expected: seen(expected) * weights((expected - self.dark).clamp_min(0)))


class _OfRoots(Physics):
    def __init__(self, linear: Physics, light: Light, seen: Any) -> None:
        self.linear, self.light, self.seen = linear, light, seen or (lambda _: 1)
        self.least = 0.5 * (0.375 / light.photons) ** 0.5

    def root(self, x: Tensor) -> Tensor:
        return (x + self.light.offset).clamp_min(self.least**2).sqrt()

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        """Fisher scoring on the Poisson likelihood. Each linear step is much like the plain one, which guides it."""
        root, linear = z.clamp_min(self.least), self.linear
        for _ in range(NEWTON_STEPS):
            expected = linear.A(self.light.from_roots(root))
            weights = gamma * self.seen(expected) / self.root(expected).square()

            def system(step: Tensor, root: Tensor = root, weights: Tensor = weights) -> Tensor:
                return step + root * linear.A_adjoint(weights * linear.A(root * step))

            pull = z - root + root * linear.A_adjoint(weights * (y - expected)) / 2
            plain = partial(linear.prox_l2, y=torch.zeros_like(y), gamma=gamma)
            step = conjugate_gradients(system, pull, torch.zeros_like(z), ITERATIONS, plain, TOLERANCE)
            root = (root + step).clamp(root / 2, 2 * root).clamp_min(self.least)
        return root
