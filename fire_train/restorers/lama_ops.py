"""The steps of LaMa that PyTorch's own layers do slowly on NHWC activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fire_train.restorers.layout import convolve


def _mirrored(size: int, margin: int, device: torch.device) -> Tensor:
    period = max(2 * size - 2, 1)
    index = torch.arange(-margin, size + margin, device=device) % period
    return torch.minimum(index, period - index)


def reflect(x: Tensor, margin: int) -> Tensor:
    batch, height, width, channels = x.shape
    index = _mirrored(height, margin, x.device)[:, None] * width + _mirrored(width, margin, x.device)
    return x.flatten(1, 2).index_select(1, index.flatten()).view(batch, *index.shape, channels)


def add_spectral(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    precise = torch.promote_types(x.dtype, torch.float32)
    spectrum = torch.view_as_real(torch.fft.rfft2(x.to(precise), dim=(1, 2), norm="ortho"))
    mixed = F.linear(spectrum.mT.flatten(3).to(x.dtype), weight, bias).relu_().to(precise)
    spectrum = torch.complex(*mixed.chunk(2, dim=-1))
    return x + torch.fft.irfft2(spectrum, x.shape[1:3], dim=(1, 2), norm="ortho").to(x.dtype)


def to_colours(x: Tensor, weight: Tensor) -> Tensor:
    return convolve(reflect(x, 3), weight)
