"""Convolutions that commute with quarter turns of the image (Cohen and Welling 2016).

Features come in groups of four, one for each turn of a filter. The work is that of a plain convolution, but there are
a quarter of the weights, and what is learned from one edge holds for the edge in four directions.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_train.networks import onednn, winograd
from fire_train.networks.layout import needs_gradient, runs_eagerly_on_cpu, to_nchw, to_nhwc, working_dtype

TURNS = 4

Kept = dict[Any, Any]  # holds each layer's whole filters, so that a solve makes them once


class TurningConv(nn.Module):
    """`pixels` names the side, `in` or `out`, whose channels are plain ones. Size 2 halves or doubles the image."""

    def __init__(self, inputs: int, outputs: int, size: int, pixels: str = "", enlarges: bool = False) -> None:
        super().__init__()
        self.pixels, self.enlarges, self.stride = pixels, enlarges, 2 if size == 2 else 1
        first, second = (inputs, outputs) if enlarges else (outputs, inputs)
        shape = (first, second // TURNS) if pixels == "out" else (first // TURNS, second)
        bound = 1 / math.sqrt(second * size**2)
        self.weight = nn.Parameter(torch.empty(*shape, size, size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs // (1 if pixels == "out" else TURNS)).uniform_(-bound, bound))
        taps = np.arange((1 if pixels else TURNS) * size**2).reshape(-1, size, size)
        turned = np.stack([np.rot90(np.roll(taps, turn, 0), turn, (1, 2)) for turn in range(TURNS)])
        self.sources: Tensor  # by turn, group and place. A turned filter takes its input's groups one further on
        self.register_buffer("sources", torch.tensor(turned), persistent=False)

    def filters(self) -> Tensor:
        taps = self.weight.unflatten(1, (-1, self.sources.shape[1])).permute(2, 3, 4, 0, 1).flatten(0, 2)
        turned = taps.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)
        if self.pixels == "out":
            return to_nchw(turned.permute(4, 2, 3, 5, 1, 0).contiguous().flatten(3))
        return to_nchw(turned.permute(4, 0, 2, 3, 5, 1).contiguous().flatten(4).flatten(0, 1))

    def whole(self, kept: Kept) -> tuple[Tensor, Tensor]:
        """The filters and biases of all turns."""
        if self.weight not in kept:
            with torch.enable_grad():  # a later call of this solve may need the gradients that this one does not
                bias = self.bias if self.pixels == "out" else self.bias.repeat_interleave(TURNS)
                kept[self.weight] = self.filters(), bias
        return kept[self.weight]

    def forward(self, x: Tensor, kept: Kept, relu: bool = False, plus: Tensor | None = None) -> Tensor:
        """`plus` is added to the result, before any ReLU."""
        weight, bias = self.whole(kept)
        if plus is None and winograd.suits(x, weight):
            y = kept.setdefault((self, winograd.Layer), winograd.Layer(weight, bias))(to_nhwc(x))
            return to_nchw(y.relu_() if relu else y)
        if self.enlarges:
            y = functional.conv_transpose2d(x, weight, bias, self.stride)
        elif self.is_fused(x, plus):
            return onednn.convolve(x, weight, bias, self.stride, relu, plus)
        else:
            y = functional.conv2d(x, weight, bias, self.stride, (weight.shape[2] - 1) // 2)
        y = y if plus is None else y.add_(plus)
        return y.relu_() if relu else y

    def rectified(self, kept: Kept) -> Callable[[Tensor], Tensor]:
        """The layer and a ReLU at their quickest, for one large image that needs no gradient."""
        if not kept.get(onednn.INT8):
            return partial(self, kept=kept, relu=True)
        if self not in kept:
            kept[self] = onednn.Int8Layer(*self.whole(kept))
        return kept[self]

    def is_fused(self, x: Tensor, *others: Tensor | None) -> bool:
        """Never where torch differentiates or records the operations."""
        operands = [each for each in (x, self.weight, *others) if each is not None]
        return (
            not needs_gradient(*operands) and runs_eagerly_on_cpu(*operands) and onednn.is_available(working_dtype(x))
        )
