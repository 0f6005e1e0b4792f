"""The steps of `restormer_ops` on CUDA: the Triton kernels as differentiable operators that torch.compile can trace."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from fire_train.networks.cuda import triton_kernels as kernels


class Tile(NamedTuple):
    rows: int
    columns: int
    channels: int
    warps: int


TILES = {
    "plain": Tile(32, 16, 32, 4),
    "gate": Tile(32, 8, 64, 4),
    "gate_backward": Tile(32, 8, 64, 4),
    "backward": Tile(64, 16, 32, 4),
}
_ENOUGH_PROGRAMS = 1024


def _tiling(name: str, x: Tensor, channels: int) -> tuple[int, int]:
    """The rows per strip, fewer where the device would stand idle, and the number of tiles per group of channels."""
    tile, (batch, height, width, _) = TILES[name], x.shape
    rows, across = tile.rows, batch * triton.cdiv(width, tile.columns)
    while rows > 8 and across * triton.cdiv(height, rows) * triton.cdiv(channels, tile.channels) < _ENOUGH_PROGRAMS:
        rows //= 2
    return rows, across * triton.cdiv(height, rows)


def _launch(kernel: Any, name: str, x: Tensor, channels: int, *arguments: Any, **constants: bool) -> None:
    tile, (rows, tiles) = TILES[name], _tiling(name, x, channels)
    with torch.cuda.device_of(x):
        kernel[(tiles * triton.cdiv(channels, tile.channels),)](
            *arguments, *x.shape[1:3], channels, rows, **constants,
            COLUMNS=tile.columns, CHANNELS=tile.channels, num_warps=tile.warps, enable_fp_fusion=True,
        )  # fmt: skip


def _like(x: Tensor, channels: int) -> Tensor:
    return x.new_empty(*x.shape[:3], channels)


@torch.library.custom_op("fire_train::depthwise", mutates_args=())
def _depthwise(x: Tensor, weight: Tensor, sizes: list[int]) -> list[Tensor]:
    """The convolution, split by channel into contiguous parts."""
    x, outputs = x.contiguous(), [_like(x, size) for size in sizes]
    for part, filters, out in zip(x.split(sizes, 3), weight.contiguous().split(sizes), outputs, strict=True):
        size = len(filters)
        _launch(kernels.depthwise, "plain", x, size, part, filters, out, None, x.shape[3], size, GATED=False)
    return outputs


@torch.library.custom_op("fire_train::depthwise_backward", mutates_args=())
def _depthwise_backward(gradients: list[Tensor], x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    x, sizes = x.contiguous(), [gradient.shape[3] for gradient in gradients]
    x_gradient = torch.empty_like(x)
    partial = weight.new_zeros(max(_tiling("backward", x, size)[1] for size in sizes), 9, x.shape[3])
    parts = x.split(sizes, 3), weight.contiguous().split(sizes), x_gradient.split(sizes, 3), partial.split(sizes, 2)
    for size, gradient, *tensors in zip(sizes, gradients, *parts, strict=True):
        _launch(kernels.depthwise_backward, "backward", x, size, gradient.contiguous(), *tensors, x.shape[3])
    return x_gradient, partial.sum(0).T.contiguous().view(weight.shape)


@torch.library.custom_op("fire_train::gate", mutates_args=())
def _gate(x: Tensor, weight: Tensor, gradient: Tensor | None) -> Tensor:
    """The gated convolution, or, given its gradient, that of the convolution, which is recomputed instead of kept."""
    x, weight, half = x.contiguous(), weight.contiguous(), x.shape[3] // 2
    name, size = ("gate", half) if gradient is None else ("gate_backward", 2 * half)
    out, gradient = _like(x, size), None if gradient is None else gradient.contiguous()
    _launch(kernels.depthwise, name, x, half, x, weight, out, gradient, 2 * half, size, GATED=True)
    return out


@torch.library.custom_op("fire_train::gram", mutates_args=())
def _gram(x: Tensor) -> Tensor:
    """x^T x in fp32, per sample."""
    runs = in_runs(x)
    widened: Any = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}  # which needs sm_80
    return torch.bmm(runs.mT, runs, **widened).unflatten(0, (len(x), -1)).sum(1)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])


def _gram_backward(ctx: Any, gradient: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    return (x.flatten(1, 2) @ (gradient + gradient.mT).to(x.dtype)).view_as(x)


_depthwise.register_fake(lambda x, weight, sizes: [_like(x, size) for size in sizes])
_depthwise_backward.register_fake(lambda gradients, x, weight: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
_gate.register_fake(lambda x, weight, gradient: _like(x, x.shape[3] // (2 if gradient is None else 1)))
_gram.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[3], x.shape[3], dtype=torch.float32))
_depthwise.register_autograd(
    lambda ctx, gradients: (*_depthwise_backward(gradients, *ctx.saved_tensors), None), setup_context=_keep_inputs
)
_gate.register_autograd(
    lambda ctx, gradient: (*_depthwise_backward([_gate(*ctx.saved_tensors, gradient)], *ctx.saved_tensors), None),
    setup_context=_keep_inputs,
)
_gram.register_autograd(_gram_backward, setup_context=_keep_inputs)


def in_runs(x: Tensor) -> Tensor:
    """Cuts each image into equal runs of pixels: a product that sums over a whole image would occupy few processors."""
    _, height, width, channels = x.shape
    wanted = max(height * width // (8 * channels), 1)
    return x.reshape(len(x) * math.gcd(height * width, 1 << min(wanted.bit_length() - 1, 5)), -1, channels)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Without a gradient. PyTorch's kernel spends a whole thread block on each pixel's few channels."""
    x, channels = x.contiguous(), x.shape[3]
    out, pixels, padded = torch.empty_like(x), x.numel() // channels, triton.next_power_of_2(channels)
    step = max(4096 // padded, 1)
    with torch.cuda.device_of(x):
        kernels.layer_norm[(triton.cdiv(pixels, step),)](
            x, weight, bias, out, pixels, channels, eps, step, padded, enable_fp_fusion=True
        )
    return out


def products_and_values(x: Tensor, pointwise: Tensor, depthwise: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    width = x.shape[3]
    qk, v = _depthwise(F.linear(x, pointwise.to(x.dtype)), depthwise, [2 * width, width])
    # One product gives q^T k and both norms, and its gradient is one product too. The unused blocks cost no traffic.
    gram = _gram(qk)
    pairs_of_heads = gram[:, :width, width:].unflatten(1, (heads, -1)).unflatten(3, (heads, -1))
    products = pairs_of_heads.diagonal(dim1=1, dim2=3).movedim(3, 1)
    return products, gram.diagonal(dim1=1, dim2=2).unflatten(1, (2, heads, -1)), v


def gated_features(x: Tensor, pointwise: Tensor, depthwise: Tensor) -> Tensor:
    return _gate(F.linear(x, pointwise.to(x.dtype)), depthwise, None)
