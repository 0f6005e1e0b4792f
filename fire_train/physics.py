"""Operators with one draw per sample. They have the methods of deepinv's physics and are tested against those.

deepinv's own are not used because a new operator is drawn at every step, and building one of theirs on a GPU makes
the host wait for the device.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn import functional

from fire_train.linear import TOLERANCE, solve_linear

PSEUDO_INVERSE_LAM = 1e6
WEIGHTED_TOLERANCE = 1e-2  # the weights are estimates themselves

Weights = Tensor | Callable[[Tensor], Tensor] | None  # a function takes the expected measurement


class Physics:
    """A linear operator. A subclass gives `A` and `A_adjoint`, and `prox_l2` if that has a closed form."""

    observed: Tensor | None = None
    """For a mask: (N, 1 or C, H, W), 1 where the value is measured."""
    gives_pictures = True
    """Whether y can be looked at, as k-space and a sinogram cannot."""
    tolerance = TOLERANCE
    """Of conjugate gradients, on the residual as a share of the right-hand side."""

    def A(self, x: Tensor) -> Tensor:
        return x

    def A_adjoint(self, y: Tensor) -> Tensor:
        return y

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        """The x that minimises gamma |Ax - y|^2 + |x - z|^2."""
        return iterative_prox(self, z, y, gamma)

    def damped(self, z: Tensor, gamma: Tensor | float) -> Tensor:
        """(I + gamma A^T A)^-1 z, which is `prox_l2` for a measurement of zero."""
        return self.prox_l2(z, torch.zeros_like(self.A(z)), gamma)

    def estimate(self, y: Tensor) -> Tensor:
        """A first guess at x."""
        return self.A_adjoint(y)


def iterative_prox(
    physics: Any, z: Tensor, y: Tensor, gamma: Tensor | float, weights: Weights = None, guess: Tensor | None = None
) -> Tensor:
    """`prox_l2` by conjugate gradients, for any linear physics. `weights` multiply the squared errors.

    A good `guess` at the change from `z` saves iterations.
    """
    expected = physics.A(z)
    weights = weights(expected.detach()) if callable(weights) else weights
    spectral = isinstance(physics, Convolution) and physics.factor == 1
    operator = OnSpectra(physics) if spectral else physics

    def pulled(error: Tensor) -> Tensor:
        return gamma * operator.A_adjoint(error if weights is None else weights * error)

    tolerance = getattr(physics, "tolerance", TOLERANCE) if weights is None else WEIGHTED_TOLERANCE
    closed = {"precondition": partial(operator.damped, gamma=gamma)} if isinstance(physics, Convolution) else {}
    guess = operator.coefficients(guess) if spectral and guess is not None else guess
    b = pulled(y - expected)
    step = solve_linear(lambda x: x + pulled(operator.A(x)), b, tolerance=tolerance, guess=guess, **closed)
    return z + (operator.image(step) if spectral else step)


class Projection(Physics):
    """An operator for which A A^T is a projection."""

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        return z + gamma / (1 + gamma) * self.A_adjoint(y - self.A(z))


class Identity(Projection):
    pass


class Mask(Projection):
    observed: Tensor

    def __init__(self, observed: Tensor) -> None:
        self.observed = observed.float()

    def A(self, x: Tensor) -> Tensor:
        return x * self.observed

    def A_adjoint(self, y: Tensor) -> Tensor:
        return y * self.observed

    def estimate(self, y: Tensor) -> Tensor:
        return _fill(y * self.observed, self.observed)


def is_a(physics: Any, *names: str) -> bool:
    """Whether it derives from one of these classes of deepinv, which takes seconds to import."""
    return any(kind.__name__ in names for kind in type(physics).__mro__)


def mask_of(physics: Any) -> Tensor | None:
    """1 where a value is measured, if `physics` is a mask: ours, or deepinv's, which may differ between channels."""
    if is_a(physics, "Inpainting"):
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
        """Keeping every nth row adds up n parts of the spectrum, so the transform back is n times smaller."""
        spectrum, (height, width) = rfft2(x) * self.spectrum, self.size
        if self.factor > 1:
            spectrum = spectrum.unflatten(-2, (self.factor, -1)).mean(-3)
        return irfft2(spectrum, s=(height // self.factor, width))[..., :: self.factor]

    def A_adjoint(self, y: Tensor) -> Tensor:
        if self.factor == 1:
            return irfft2(rfft2(y) * self.spectrum.conj(), s=self.size)
        spread = rfft2(functional.pad(y[..., None], (0, self.factor - 1)).flatten(-2))
        parts = spread.unsqueeze(-3) * self.spectrum.conj().unflatten(-2, (self.factor, -1))
        return irfft2(parts.flatten(-3, -2), s=self.size)

    @cached_property
    def gram(self) -> Tensor:
        """The spectrum of A A^T, which is itself a convolution."""
        power = self.spectrum.real.square() + self.spectrum.imag.square()
        if self.factor == 1:
            return power
        (height, width), factor = self.size, self.factor
        mirrored = power[..., 1 : (width + 1) // 2].flip(-2, -1).roll(1, -2)
        aliases = torch.cat([power, mirrored], -1).view(len(power), 1, factor, height // factor, factor, -1)
        return aliases.mean((2, 4))[..., : width // factor // 2 + 1]

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        if self.factor == 1:
            error = rfft2(y) - rfft2(z) * self.spectrum
            return z + irfft2(error * (self.spectrum.conj() / (self.gram + 1 / gamma)), s=self.size)
        return z + self.A_adjoint(irfft2(rfft2(y - self.A(z)) / (self.gram + 1 / gamma), s=y.shape[-2:]))

    def damped(self, z: Tensor, gamma: Tensor | float) -> Tensor:
        if self.factor == 1:
            return irfft2(rfft2(z) * (1 + gamma * self.gram).reciprocal(), s=self.size)
        return super().damped(z, gamma)

    def estimate(self, y: Tensor) -> Tensor:
        blurred = self.A_adjoint(y)
        return blurred if self.factor == 1 else self.prox_l2(blurred, y, PSEUDO_INVERSE_LAM)


class OnSpectra(Physics):
    """A blur as an operator on an image's orthonormal Fourier coefficients, real and imaginary parts side by side.

    There, a step of conjugate gradients takes two transforms in place of six.
    """

    def __init__(self, blur: Convolution) -> None:
        self.size, self.gram = blur.size, blur.gram.repeat_interleave(2, -1)
        self.copies = torch.ones_like(blur.gram[0, 0, 0])  # most columns stand for their conjugates too
        self.copies[1 : (blur.size[1] + 1) // 2] = 2
        self.there, self.back = blur.spectrum / self.copies.sqrt(), blur.spectrum.conj() * self.copies.sqrt()

    def _image(self, coefficients: Tensor, factors: Tensor) -> Tensor:
        spectrum = torch.view_as_complex(coefficients.contiguous().unflatten(-1, (-1, 2)))
        return irfft2(spectrum * factors, s=self.size, norm="ortho")

    def image(self, coefficients: Tensor) -> Tensor:
        return self._image(coefficients, self.copies.rsqrt())

    def _coefficients(self, image: Tensor, factors: Tensor) -> Tensor:
        return torch.view_as_real(rfft2(image, norm="ortho") * factors).flatten(-2)

    def coefficients(self, image: Tensor) -> Tensor:
        return self._coefficients(image, self.copies.sqrt())

    def A(self, x: Tensor) -> Tensor:
        return self._image(x, self.there)

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self._coefficients(y, self.back)

    def damped(self, z: Tensor, gamma: Tensor | float) -> Tensor:
        return z / (1 + gamma * self.gram)


class Nonlinear(Physics):
    """Any map from images to images of the same size. It has no adjoint.

    As a problem, its output is taken for a noisy copy of the image.
    """

    def __init__(self, apply: Callable[[Tensor], Tensor]) -> None:
        self.apply = apply

    def A(self, x: Tensor) -> Tensor:
        return self.apply(x)

    def A_adjoint(self, y: Tensor) -> Tensor:
        raise TypeError("a nonlinear degradation has no adjoint")

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        return (z + gamma * y) / (1 + gamma)

    def estimate(self, y: Tensor) -> Tensor:
        return y


class Padded(Physics):
    """Downsampling whose y is padded to the image's size, so that it can share a batch with other operators."""

    def __init__(self, downsampling: Convolution) -> None:
        self.downsampling, self.factor = downsampling, downsampling.factor
        self.rows, self.columns = (side // self.factor for side in downsampling.size)

    def A(self, x: Tensor) -> Tensor:
        return functional.pad(self.downsampling.A(x), (0, x.shape[-1] - self.columns, 0, x.shape[-2] - self.rows))

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.downsampling.A_adjoint(y[..., : self.rows, : self.columns])

    def prox_l2(self, z: Tensor, y: Tensor, gamma: Tensor | float) -> Tensor:
        return self.downsampling.prox_l2(z, y[..., : self.rows, : self.columns], gamma)

    def estimate(self, y: Tensor) -> Tensor:
        return self.downsampling.estimate(y[..., : self.rows, : self.columns])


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
