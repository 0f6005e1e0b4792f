"""Single-coil MRI that leaves out lines of k-space, with the operator and the Gaussian masks of deepinv."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, fft
from torch.nn import functional

from fire_train.config.operators import MriOptions
from fire_train.degradations.base import Degradation
from fire_train.physics import Projection
from fire_train.registry import DEGRADATIONS
from fire_train.rng import Rng

PHASE_CELLS = 3  # across the image


class SampledFourier(Projection):
    """Images and k-space have two channels, real and imaginary. `lines` is (N, 1, 1, W), with the origin central."""

    gives_pictures = False

    def __init__(self, lines: Tensor) -> None:
        self.lines = lines

    def A(self, x: Tensor) -> Tensor:
        return self.lines * _centred(fft.fft2, x)

    def A_adjoint(self, y: Tensor) -> Tensor:
        return _centred(fft.ifft2, self.lines * y)


def _centred(transform: Callable[..., Tensor], x: Tensor) -> Tensor:
    values = fft.fftshift(transform(fft.ifftshift(torch.complex(*x.unbind(1)), (1, 2)), norm="ortho"), (1, 2))
    return torch.stack([values.real, values.imag], 1)


@DEGRADATIONS.register(MriOptions)
class Mri(Degradation):
    def subject(self, image: Tensor, rng: Rng) -> Tensor:
        """The picture's luma is the magnitude. The phase is smooth and random, as a scanner's is."""
        cells = rng.split("phase").between((-self.options.phase, self.options.phase), 1, PHASE_CELLS, PHASE_CELLS)
        phase = functional.interpolate(cells, image.shape[-2:], mode="bicubic", align_corners=True)
        return super().subject(image, rng)[:, :1] * torch.cat([phase.cos(), phase.sin()], 1)

    def operator(self, x: Tensor, rng: Rng) -> SampledFourier:
        """The central lines, and others drawn without replacement by the Gumbel trick."""
        width, acceleration = x.shape[-1], self.options.acceleration
        central = int((0.08 if acceleration < 8 else 0.04) * width)
        offsets = torch.arange(width, device=x.device) - width // 2
        chance = torch.exp(-50 * ((offsets + width // 2 - width / 2) / width).square()) + 0.5 / acceleration
        ranks = chance.log() - rng.split("lines").uniform(width).log().neg().log()
        ranks = ranks.masked_fill((offsets >= -(central // 2)) & (offsets < max(central - central // 2, 1)), math.inf)
        kept = ranks.topk(max(int(width / acceleration), central, 1)).indices
        return SampledFourier(torch.zeros_like(ranks).scatter_(1, kept, 1)[:, None, None])
