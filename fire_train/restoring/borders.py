"""A real measurement does not wrap around. Given a likely continuation past its edges, it does."""

from collections.abc import Callable

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import fftfreq, irfft, irfft2, rfft, rfft2, rfftfreq
from torch.nn import functional

from fire_train.linear import toeplitz_inverse
from fire_train.physics import Convolution

FREE_PIXELS = 32  # between opposite edges, beyond what the kernel reaches, for the scene to change in
STRIDE = 8
ROUGHNESS = 0.01  # mean squared difference between neighbouring pixels, summed over both axes
LEAST_NOISE = 0.002
SWEEPS = 3


def continued(y: Tensor, kernels: Tensor, factor: int, noise: float) -> tuple[Tensor, Convolution]:
    """`y` extended to the right and below, and the circular operator that explains it.

    The extension is the mean of what was not seen, given what was, if the scene's spectrum falls as 1 / f^2 as that of
    photographs does. It is the boundary of Reeves (IEEE TIP 2005). Given all else, the strip on the right has a closed
    form, and so has the one below. They take turns until they agree at the corners.
    """
    height, width = y.shape[-2:]
    rows, columns = (
        STRIDE * next_fast_len(-(-(side + (reach + FREE_PIXELS) // factor) // STRIDE), real=True)
        for side, reach in zip((height, width), kernels.shape[-2:], strict=True)
    )
    physics = Convolution(kernels, (rows * factor, columns * factor), factor)
    down, across = fftfreq(rows, device=y.device)[:, None], rfftfreq(columns, device=y.device)
    laplacian = 4 * (torch.sin(torch.pi * down).square() + torch.sin(torch.pi * across).square())
    scene = ROUGHNESS * factor**2 / (laplacian + 1 / FREE_PIXELS**2)
    precision = 1 / (physics.gram[0, 0] * scene + max(noise, LEAST_NOISE) ** 2)
    taps = irfft2(precision.to("cpu" if y.is_mps else y.device, torch.float64), s=(rows, columns))  # Apple has no fp64
    right, below = _strip_inverse(taps, columns - width), _strip_inverse(taps.T, rows - height)

    mean = y.mean((2, 3), keepdim=True)
    image = functional.pad(y - mean, (0, columns - width, 0, rows - height))

    def gradient() -> Tensor:
        return irfft2(rfft2(image).mul_(precision), s=(rows, columns))

    for _ in range(SWEEPS):
        image[..., width:] -= right(gradient()[..., width:])
        image[..., height:, :] -= below(gradient()[..., height:, :].mT).mT
    return image + mean, physics


def _strip_inverse(taps: Tensor, columns: int) -> Callable[[Tensor], Tensor]:
    """Undoes the circular filter `taps` within a strip of whole columns. Each vertical frequency is a system."""
    inverse = toeplitz_inverse(rfft(taps[:, :columns], dim=0))
    return lambda strip: irfft(inverse(rfft(strip.to(taps), dim=-2)), len(taps), dim=-2).to(strip)
