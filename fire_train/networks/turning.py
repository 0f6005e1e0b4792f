"""Convolutions that commute with quarter turns of the image (Cohen and Welling 2016).

Features come in groups of four, one for each turn of a filter. The work is that of a plain convolution, but there are
a quarter of the weights, and what is learned from one edge holds for the edge in four directions.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional

from fire_train.networks import onednn
from fire_train.networks.layout import working_dtype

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

    def filters(self) -> Tensor:
        """A turned filter also takes its input's groups one place further on."""
        weight, turns = self.weight, range(TURNS)
        if self.pixels == "out":
            whole = torch.stack([weight.rot90(turn, (2, 3)) for turn in turns], 2).flatten(1, 2)
        else:
            groups = weight.unflatten(1, (-1, 1 if self.pixels == "in" else TURNS))
            whole = torch.stack([groups.roll(turn, 2).flatten(1, 2).rot90(turn, (2, 3)) for turn in turns], 1).flatten(
                0, 1
            )
        return whole.contiguous(memory_format=torch.channels_last)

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
        if not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        operands = [each for each in (x, self.weight, *others) if each is not None]
        backward = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        forward = any(unpack_dual(each).tangent is not None for each in operands)
        return not (backward or forward) and onednn.is_available(working_dtype(x))
