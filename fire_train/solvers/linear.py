"""Solving a linear system for each image of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]


def conjugate_gradients(
    system: Operator, b: Tensor, x: Tensor, iterations: int, precondition: Operator = lambda residual: residual
) -> Tensor:
    """A fixed number of steps for each image.

    deepinv's stops when the whole batch has converged, which would tie an image's result to its neighbours'.
    """

    def dot(p: Tensor, q: Tensor) -> Tensor:
        return (p * q).sum((1, 2, 3), keepdim=True)

    floor = 1e-12 * dot(b, precondition(b))  # below this the residual is rounding, and a further step could only harm
    residual = b - system(x)
    direction = precondition(residual)
    size = dot(residual, direction)
    for _ in range(iterations):
        mapped = system(direction)
        length = torch.where(size > floor, size / dot(direction, mapped), 0)
        x, residual = x + length * direction, residual - length * mapped
        steepest, last = precondition(residual), size
        size = dot(residual, steepest)
        direction = steepest + size / last.clamp_min(1e-30) * direction
    return x
