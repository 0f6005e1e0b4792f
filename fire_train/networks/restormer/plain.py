"""The steps of `restormer_ops` from PyTorch's own kernels, with gradients arranged for a CPU's caches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fire_train.networks.layout import convolve, to_nchw

CACHED_ELEMENTS = 1 << 20


def _depthwise(x: Tensor, filters: Tensor) -> Tensor:
    return convolve(x, filters, padding=1, groups=len(filters))


def _filter_gradient(gradient: Tensor, x: Tensor, filters: Tensor) -> Tensor:
    """oneDNN passes over the images once per 16 channels, so it gets them in strips that stay in the cache."""
    weight, (_, height, width, channels) = filters.to(x.dtype), x.shape

    def of(gradient: Tensor, x: Tensor, padding: int) -> Tensor:
        options = None, [1, 1], [padding, 1], [1, 1], False, [0, 0], channels, [False, True, False]
        return torch.ops.aten.convolution_backward(to_nchw(gradient), to_nchw(x), weight, *options)[1].to(filters.dtype)

    if x.numel() <= 2 * CACHED_ELEMENTS or x[0].numel() < CACHED_ELEMENTS // 2 or not x.is_cpu:
        return of(gradient, x, 1)
    rows, total = max(CACHED_ELEMENTS // (width * channels), 1), torch.zeros_like(filters)
    for image, upstream in zip(x.split(1), gradient.split(1), strict=True):
        for top in range(0, height, rows):
            edges = 0, 0, 0, 0, int(top == 0), int(top + rows >= height)
            strip = F.pad(image[:, max(top - 1, 0) : top + rows + 1], edges)
            total += of(upstream[:, top : top + rows].clone(), strip, 0)
    return total


class _Features(torch.autograd.Function):
    """A 1x1, then a depthwise convolution, in equal parts: splitting the weights is free, the activations not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pointwise: Tensor, depthwise: Tensor, parts: int) -> tuple[Tensor, ...]:
        hidden = [F.linear(x, matrix) for matrix in pointwise.chunk(parts)]
        ctx.save_for_backward(x, pointwise, depthwise, *hidden)
        return tuple(map(_depthwise, hidden, depthwise.chunk(parts)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, pointwise, depthwise, *hidden = ctx.saved_tensors
        pixels, parts = x.flatten(0, 2), len(hidden)
        x_gradient, matrix_gradients, filter_gradients = torch.empty_like(pixels), [], []
        for part, (matrix, filters) in enumerate(zip(pointwise.chunk(parts), depthwise.chunk(parts), strict=True)):
            gradient = gradients[part].contiguous()
            filter_gradients.append(_filter_gradient(gradient, hidden[part], filters))
            gradient = _depthwise(gradient, filters.flip(2, 3)).flatten(0, 2)  # oneDNN's own backward is slower
            matrix_gradients.append(gradient.T @ pixels)
            x_gradient.addmm_(gradient, matrix, beta=min(part, 1))
        return x_gradient.view_as(x), torch.cat(matrix_gradients), torch.cat(filter_gradients), None


class _Products(torch.autograd.Function):
    """q^T k and the squared norms, without the fp32 copies and extra passes of autograd's own rules."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        ctx.shape, precise = q.shape, torch.promote_types(q.dtype, torch.float32)
        squares = torch.stack([(t * t).sum(2).sum(1, dtype=precise) for t in (q, k)], 1).unflatten(2, (heads, -1))
        q, k = (t.flatten(1, 2).unflatten(2, (heads, -1)).transpose(1, 2).flatten(0, 1).contiguous() for t in (q, k))
        ctx.save_for_backward(q, k)
        return torch.bmm(q.mT, k).unflatten(0, (-1, heads)).to(precise), squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, products: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, None]:
        q, k = ctx.saved_tensors
        heads, products = products.shape[1], products.flatten(0, 1).to(q.dtype)
        q_scale, k_scale = (2 * squares).to(q.dtype).transpose(0, 1).flatten(1, 2)[:, :, None]
        gradients = k.bmm(products.mT).addcmul_(q, q_scale), q.bmm(products).addcmul_(k, k_scale)
        q, k = (t.unflatten(0, (-1, heads)).transpose(1, 2).reshape(ctx.shape) for t in gradients)
        return q, k, None


class _Gate(torch.autograd.Function):
    """gelu(a) * b. Keeping its two partial derivatives takes one tensor less than autograd's a, b and gelu(a)."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        gelu = F.gelu(a)
        ctx.save_for_backward(torch.ops.aten.gelu_backward(b, a), gelu)
        return gelu * b

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient * derivative for derivative in ctx.saved_tensors)


class _LayerNorm(torch.autograd.Function):
    """PyTorch's CPU kernel sums the weight's and bias's gradients in bf16: 30 to 80% off over a 256-pixel patch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        normalised, mean, rstd = torch.native_layer_norm(x, weight.shape, None, None, eps)
        ctx.save_for_backward(x, normalised, mean, rstd, weight)
        return torch.addcmul(bias, normalised, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, normalised, mean, rstd, weight = ctx.saved_tensors
        backward = torch.ops.aten.native_layer_norm_backward
        x_gradient = backward(gradient, x, weight.shape, mean, rstd, weight, None, [True, False, False])[0]
        return x_gradient, (gradient * normalised).sum((0, 1, 2)), gradient.sum((0, 1, 2)), None


def in_runs(x: Tensor) -> Tensor:
    return x.flatten(1, 2)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    if x.is_cpu and x.dtype == torch.bfloat16 and torch.is_grad_enabled():
        return _LayerNorm.apply(x, weight, bias, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def products_and_values(x: Tensor, pointwise: Tensor, depthwise: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _Features.apply(x, pointwise.to(x.dtype), depthwise, 3)
    return *_Products.apply(q, k, heads), v


def gated_features(x: Tensor, pointwise: Tensor, depthwise: Tensor) -> Tensor:
    a, b = _Features.apply(x, pointwise.to(x.dtype), depthwise, 2)
    return _Gate.apply(a, b) if a.requires_grad else F.gelu(a).mul_(b)
