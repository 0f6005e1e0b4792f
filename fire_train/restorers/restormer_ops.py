"""The steps of a Restormer block that touch its large NHWC activations. Weights come in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fire_train.restorers.layout import convolve


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)


def _features(x: Tensor, pointwise: Tensor, depthwise: Tensor, parts: int) -> list[Tensor]:
    pairs = zip(pointwise.to(x.dtype).chunk(parts), depthwise.chunk(parts), strict=True)
    return [convolve(F.linear(x, matrix), filters, padding=1, groups=len(filters)) for matrix, filters in pairs]


def cosines_and_values(x: Tensor, pointwise: Tensor, depthwise: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    q, k, v = _features(x, pointwise, depthwise, 3)
    q, k = (t.flatten(1, 2).unflatten(2, (heads, -1)).transpose(1, 2) for t in (q, k))
    a, b = (torch.linalg.vector_norm(t, dim=2, keepdim=True, dtype=pointwise.dtype).clamp_min(1e-12) for t in (q, k))
    return (q.mT @ k) / (a.mT * b), v


def gated_features(x: Tensor, pointwise: Tensor, depthwise: Tensor) -> Tensor:
    gate, value = _features(x, pointwise, depthwise, 2)
    return F.gelu(gate) * value


def add_product(residual: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    return residual + (x.flatten(1, 2) @ matrix).view_as(residual)
