"""A real measurement does not wrap around. Given a likely continuation past its edges, it does."""

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq
from torch.nn import functional

from fire_train.linear import conjugate_gradients
from fire_train.physics import Convolution

FREE_PIXELS = 32  # between opposite edges, beyond what the kernel reaches, for the scene to change in
STRIDE = 8
ROUGHNESS = 0.01  # mean squared difference between neighbouring pixels, summed over both axes
LEAST_NOISE = 0.002
ITERATIONS = 30


def continued(y: Tensor, kernels: Tensor, factor: int, noise: float) -> tuple[Tensor, Convolution]:
    """`y` extended to the right and below, and the circular operator that explains it.

    The extension is the mean of what was not seen, given what was, if the scene's spectrum falls as 1 / f^2 as that of
    photographs does. It is the boundary of Reeves (IEEE TIP 2005), solved for with preconditioned conjugate gradients.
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
    covariance = physics.gram * scene + max(noise, LEAST_NOISE) ** 2
    unseen = functional.pad(y.new_zeros(height, width), (0, columns - width, 0, rows - height), value=1)

    def filtered(image: Tensor, spectrum: Tensor) -> Tensor:
        return irfft2(rfft2(image) * spectrum, s=(rows, columns)) * unseen

    mean = y.mean((2, 3), keepdim=True)
    seen, precision = functional.pad(y - mean, (0, columns - width, 0, rows - height)), 1 / covariance
    rest = conjugate_gradients(
        lambda image: filtered(image, precision),
        -filtered(seen, precision),
        torch.zeros_like(seen),
        ITERATIONS,
        lambda residual: filtered(residual, covariance),
    )
    return mean + seen + rest, physics
