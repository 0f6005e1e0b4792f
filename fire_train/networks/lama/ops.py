"""The steps of LaMa that PyTorch's own layers do slowly on NHWC activations.

LaMa transforms many small maps. As matrix products the Fourier transforms need no complex tensors and no change of
layout, which cost an FFT more than its arithmetic saves.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fire_train.networks.layout import convolve, to_nchw


class Grid(NamedTuple):
    """What all layers need on maps of one size. `forward` and `inverse` transform the rows, `down` the columns."""

    border: Tensor
    forward: Tensor
    inverse: Tensor
    down: Tensor


def _mirrored(size: int, margin: int, device: torch.device) -> Tensor:
    period = max(2 * size - 2, 1)
    index = torch.arange(-margin, size + margin, device=device) % period
    return torch.minimum(index, period - index)


def reflection(x: Tensor, margin: int) -> Tensor:
    """For each pixel of the batch after reflection padding, the number of its source. Unlike F.pad, for any size."""
    batch, height, width, _ = x.shape
    rows = torch.arange(batch, device=x.device)[:, None] * height + _mirrored(height, margin, x.device)
    return rows[..., None] * width + _mirrored(width, margin, x.device)


class _Reflect(torch.autograd.Function):
    """A gather whose gradient scatters only the margin."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor) -> Tensor:
        ctx.margin = (sources.shape[1] - x.shape[1]) // 2
        ctx.save_for_backward(sources)
        return x.flatten(0, 2).index_select(0, sources.flatten()).unflatten(0, sources.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (sources,) = ctx.saved_tensors
        before, inner, after = slice(ctx.margin), slice(ctx.margin, -ctx.margin), slice(-ctx.margin, None)
        total = gradient[:, inner, inner].clone(memory_format=torch.contiguous_format)
        for rows, columns in (before, slice(None)), (after, slice(None)), (inner, before), (inner, after):
            margin = gradient[:, rows, columns].flatten(0, 2)
            total.flatten(0, 2).index_add_(0, sources[:, rows, columns].flatten(), margin)
        return total, None


def reflect(x: Tensor, sources: Tensor) -> Tensor:
    return _Reflect.apply(x, sources)


def _waves(size: int, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of the first `count` rows of the orthonormal DFT matrix."""
    steps = torch.arange(size, device=like.device)
    angles = (steps[:count, None] * steps % size).to(torch.promote_types(like.dtype, torch.float32))
    angles = angles * (-2 * math.pi / size)
    return angles.cos() / math.sqrt(size), angles.sin() / math.sqrt(size)


def grid_of(x: Tensor) -> Grid:
    _, height, width, _ = x.shape
    across = torch.stack(_waves(width, width // 2 + 1, x), dim=1)  # frequency, part, column
    real, imaginary = _waves(height, height, x)
    down = torch.stack([torch.stack([real, -imaginary], 1), torch.stack([imaginary, real], 1)], 1)
    # The inverse is the transpose, with the frequencies that also stand for their conjugates counted twice.
    back = across.clone()
    back[1 : (width + 1) // 2] *= 2
    return Grid(reflection(x, 1), across.flatten(0, 1), back.flatten(0, 1).T, down.view(2 * height, 2 * height))


def _apply(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(x), -1, -1), x)


def add_spectral(x: Tensor, grid: Grid, weight: Tensor, bias: Tensor) -> Tensor:
    """x + irfft2(relu(linear(rfft2(x)))), where the linear layer sees all real parts, then all imaginary parts."""
    batch, height, width, channels = x.shape

    def mix(spectrum: Tensor) -> Tensor:
        return F.linear(spectrum.view(-1, 2 * channels).to(x.dtype), weight, bias).relu_().view_as(spectrum)

    columns = x.transpose(1, 2).to(grid.down.dtype, memory_format=torch.contiguous_format).reshape(batch, width, -1)
    spectrum = _apply(grid.down, _apply(grid.forward, columns).view(-1, 2 * height, channels))
    spectrum = _apply(grid.down.T, mix(spectrum).to(grid.down.dtype))
    columns = _apply(grid.inverse, spectrum.view(batch, -1, height * channels))
    return x + columns.view(batch, width, height, channels).to(x.dtype).transpose(1, 2)


def to_colours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The last, 7x7 convolution with reflection padding. The result is NCHW, in the bias's precision.

    Three outputs would leave the matrix units mostly idle, so each column of the filter gets outputs of its own.
    """
    width, size = x.shape[2], weight.shape[3]
    columns = F.pad(weight.permute(3, 0, 1, 2).flatten(0, 1), (0, 0, 0, 0, 0, -3 * size % 8))
    partial = convolve(reflect(x, reflection(x, size // 2)), columns[..., None])
    planes = to_nchw(partial)[:, : 3 * size].contiguous().chunk(size, dim=1)
    return sum((plane[..., shift : shift + width] for shift, plane in enumerate(planes)), bias.view(1, 3, 1, 1))
