"""Operators with one draw per sample. They have the methods of deepinv's physics and are tested against those.

deepinv's own are not used because a new operator is drawn at every step, and building one of theirs on a GPU makes
the host wait for the device.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn import functional

PSEUDO_INVERSE_LAM = 1e6


class Physics:
    """The identity. Other operators override what differs."""

    observed: Tensor | None = None
    """For a mask: (N, 1, H, W), 1 where the pixel is measured."""

    def A(self, x: Tensor) -> Tensor:
        return x

    def A_adjoint(self, y: Tensor) -> Tensor:
        return y

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        """The x that minimises gamma |Ax - y|^2 + |x - z|^2. This form holds whenever A A^T is a projection."""
        return z + gamma / (1 + gamma) * self.A_adjoint(y - self.A(z))

    def estimate(self, y: Tensor) -> Tensor:
        """A first guess at x."""
        return self.A_adjoint(y)


class Mask(Physics):
    observed: Tensor

    def __init__(self, observed: Tensor) -> None:
        self.observed = observed.float()

    def A(self, x: Tensor) -> Tensor:
        return x * self.observed

    def A_adjoint(self, y: Tensor) -> Tensor:
        return y * self.observed

    def estimate(self, y: Tensor) -> Tensor:
        return _fill(y * self.observed, self.observed)


def mask_of(physics: Any) -> Tensor | None:
    """1 where a value is measured, if `physics` is a mask: ours, or deepinv's, which may differ between channels."""
    if any(kind.__name__ == "Inpainting" for kind in type(physics).__mro__):
        return physics.mask.float()
    return getattr(physics, "observed", None)


def _fill(masked: Tensor, observed: Tensor) -> Tensor:
    """Fill the holes with the mean of the nearest observed pixels, from ever coarser copies of the image."""
    if masked.shape[-2:] == (1, 1):
        return masked
    total, share = (functional.avg_pool2d(part, 2, ceil_mode=True) for part in (masked, observed))
    coarse = _fill(total / share.clamp_min(1e-6), (share > 0).float())
    return masked + (1 - observed) * functional.interpolate(coarse, masked.shape[-2:], mode="bilinear")


class Convolution(Physics):
    """A true, circular convolution, of which every `factor`-th pixel is kept.

    `kernels` is (N or 1, h, w), centred at (h // 2, w // 2). One that is larger than the image wraps around it.
    """

    def __init__(self, kernels: Tensor, size: Sequence[int], factor: int = 1) -> None:
        (count, rows, columns), (height, width) = kernels.shape, size
        self.size, self.factor = (height, width), factor
        canvas = functional.pad(kernels, (0, -columns % width, 0, -rows % height))
        canvas = canvas.view(count, -1, height, canvas.shape[2] // width, width).sum((1, 3))
        self.spectrum = rfft2(canvas.roll((-(rows // 2), -(columns // 2)), (1, 2)))[:, None]

    def A(self, x: Tensor) -> Tensor:
        return irfft2(rfft2(x) * self.spectrum, s=self.size)[..., :: self.factor, :: self.factor]

    def A_adjoint(self, y: Tensor) -> Tensor:
        x = y.new_zeros(*y.shape[:2], *self.size)
        x[..., :: self.factor, :: self.factor] = y
        return irfft2(rfft2(x) * self.spectrum.conj(), s=self.size)

    @cached_property
    def gram(self) -> Tensor:
        """The spectrum of A A^T, which is itself a convolution."""
        autocorrelation = irfft2(self.spectrum.abs().double().square(), s=self.size)
        return rfft2(autocorrelation[..., :: self.factor, :: self.factor]).real.clamp_min(0).float()

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        return z + self.A_adjoint(irfft2(rfft2(y - self.A(z)) / (self.gram + 1 / gamma), s=y.shape[-2:]))

    def estimate(self, y: Tensor) -> Tensor:
        blurred = self.A_adjoint(y)
        return blurred if self.factor == 1 else self.prox_l2(blurred, y, PSEUDO_INVERSE_LAM)


class Nonlinear(Physics):
    """Any map from images to images of the same size. It can degrade for a prior, but has no adjoint."""

    def __init__(self, apply: Callable[[Tensor], Tensor]) -> None:
        self.apply = apply

    def A(self, x: Tensor) -> Tensor:
        return self.apply(x)

    def A_adjoint(self, y: Tensor) -> Tensor:
        raise TypeError("a nonlinear degradation has no adjoint")

    def estimate(self, y: Tensor) -> Tensor:
        return y


class Padded(Physics):
    """A reduction whose y is padded to the image's size, so that it can share a batch with other operators."""

    def __init__(self, reduction: Convolution) -> None:
        self.reduction, self.factor = reduction, reduction.factor
        self.rows, self.columns = (side // self.factor for side in reduction.size)

    def A(self, x: Tensor) -> Tensor:
        return functional.pad(self.reduction.A(x), (0, x.shape[-1] - self.columns, 0, x.shape[-2] - self.rows))

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.reduction.A_adjoint(y[..., : self.rows, : self.columns])

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        return self.reduction.prox_l2(z, y[..., : self.rows, : self.columns], gamma)

    def estimate(self, y: Tensor) -> Tensor:
        return self.reduction.estimate(y[..., : self.rows, : self.columns])


class Choice(Physics):
    """Sample i gets operator `chosen[i]`. All are computed for all samples, so that the host need not know which."""

    def __init__(self, parts: Sequence[Physics], chosen: Tensor) -> None:
        self.parts, self.chosen = parts, chosen
        if masks := [part.observed for part in parts if part.observed is not None]:
            everything = torch.ones_like(masks[0])
            self.observed = self._pick(lambda part: everything if part.observed is None else part.observed)

    def _pick(self, compute: Callable[[Physics], Tensor]) -> Tensor:
        result = compute(self.parts[0])
        for number, part in enumerate(self.parts[1:], 1):
            result = torch.where((self.chosen == number).view(-1, 1, 1, 1), compute(part), result)
        return result

    def A(self, x: Tensor) -> Tensor:
        return self._pick(lambda part: part.A(x))

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self._pick(lambda part: part.A_adjoint(y))

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        return self._pick(lambda part: part.prox_l2(z, y, gamma))

    def estimate(self, y: Tensor) -> Tensor:
        return self._pick(lambda part: part.estimate(y))
