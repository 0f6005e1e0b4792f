"""Solving a linear system for each image of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fft import fft, ifft
from torch.nn import functional

Operator = Callable[[Tensor], Tensor]

TOLERANCE = 1e-4  # on the residual, as a share of b
ROUNDING = 1e-6  # a smaller share is rounding, and a further step could only harm
MOST_ITERATIONS = 100


def _unchanged(residual: Tensor) -> Tensor:
    return residual


def conjugate_gradients(
    system: Operator,
    b: Tensor,
    iterations: int,
    precondition: Operator = _unchanged,
    tolerance: float = 0,
    start: Tensor | None = None,
) -> Tensor:
    """At most `iterations` steps from `start` or zero. Without a `tolerance`, the host never waits for the device.

    Each image stops by itself. deepinv's stops with the whole batch, which would tie a result to its neighbours'.
    """

    def dot(p: Tensor, q: Tensor) -> Tensor:
        return (p * q).sum((1, 2, 3), keepdim=True)

    x, residual = (torch.zeros_like(b), b) if start is None else (start, b - system(start))
    direction = precondition(residual)
    size = dot(residual, direction)
    enough = max(tolerance, ROUNDING) ** 2 * (size if start is None else dot(b, precondition(b)))
    for _ in range(iterations):
        going = size > enough
        if tolerance and not going.any():
            break
        mapped = system(direction)
        length = going * size / torch.where(going, dot(direction, mapped), 1)
        x, residual = x.addcmul(length, direction), residual.addcmul(-length, mapped)
        steepest, last = precondition(residual), size
        size = dot(residual, steepest)
        direction = steepest.addcmul(size / torch.where(going, last, 1) * going, direction)
    return x


def solve_linear(
    system: Operator,
    b: Tensor,
    precondition: Operator = _unchanged,
    tolerance: float = TOLERANCE,
    guess: Tensor | None = None,
) -> Tensor:
    """The x with system(x) = b, for a symmetric, positive definite system.

    Its gradient is one more solve (the implicit function theorem), so memory does not grow with the iterations.
    """

    @torch.no_grad()
    def solve(right: Tensor, near: Tensor | None = None) -> Tensor:
        sizes = right.abs() if near is None else torch.maximum(right.abs(), near.abs())
        scale = sizes.amax((1, 2, 3), keepdim=True).clamp_min(1e-30)  # a gradient's square could underflow
        start = None if near is None else near / scale
        return scale * conjugate_gradients(system, right / scale, MOST_ITERATIONS, precondition, tolerance, start)

    x = solve(b, guess)
    if not torch.is_grad_enabled() or not (residual := b - system(x)).requires_grad:
        return x
    residual.register_hook(solve)
    return x + (residual - residual.detach())


def toeplitz_inverse(first: Tensor) -> Operator:
    """Solves one Hermitian, positive definite Toeplitz system for each row of `first`, which is its first column.

    Durbin's recursion finds the first column of the inverse, and Gohberg and Semencul's formula the rest. A dense
    factorisation would need gigabytes for a large kernel, and SciPy's solver takes one system at a time.
    """
    length, column, error = first.shape[1], torch.ones_like(first[:, :1]), first[:, :1].real
    for n in range(1, length):
        reflection = -(first[:, 1 : n + 1].flip(1) * column).sum(1, keepdim=True) / error
        column = functional.pad(column, (0, 1))
        column, error = column + reflection * column.flip(1).conj(), error * (1 - reflection.abs().square())
    size = 1 << (2 * length - 1).bit_length()
    added, taken = fft(column, size), fft(functional.pad(column[:, 1:].flip(1).conj(), (1, 0)), size)

    def solve(right: Tensor) -> Tensor:
        spectrum = fft(right, size)
        one, other = (each * fft(ifft(each.conj() * spectrum)[..., :length], size) for each in (added, taken))
        return ifft(one - other)[..., :length] / error

    return solve
