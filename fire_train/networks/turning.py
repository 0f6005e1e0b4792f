"""Convolutions that commute with quarter turns of the image (Cohen and Welling 2016).

Features come in groups of four, one for each turn of a filter. The work is that of a plain convolution, but there are
a quarter of the weights, and what is learned from one edge holds for the edge in four directions.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_train.networks import onednn
from fire_train.networks.layout import working_dtype

TURNS = 4
LEAST_INT8_WORK = 24 * 48 * 128**2  # inputs x outputs x pixels; for less, rounding the operands costs what it saves

Kept = dict[Any, Any]  # holds each layer's whole filters, so that a solve makes them once


class TurningConv(nn.Module):
    """`pixels` names the side, `in` or `out`, whose channels are plain ones. Size 2 halves or doubles the image."""

    precision = "fp32"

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

    def forward(self, x: Tensor, kept: Kept, relu: bool = False, plus: Tensor | None = None) -> Tensor:
        """`plus` is added to the result."""
        if self.weight not in kept:
            with torch.enable_grad():  # a later call of this solve may need the gradients that this one does not
                kept[self.weight] = self.filters()
                kept[self.bias] = self.bias if self.pixels == "out" else self.bias.repeat_interleave(TURNS)
        weight, bias = kept[self.weight], kept[self.bias]
        if self.enlarges:
            y = functional.conv_transpose2d(x, weight, bias, self.stride)
        elif not self._is_fused(x, plus):
            y = functional.conv2d(x, weight, bias, self.stride, (weight.shape[2] - 1) // 2)
        elif self.precision == "int8" and relu and x[0].numel() * len(weight) >= LEAST_INT8_WORK:
            if self not in kept:
                kept[self] = onednn.Int8Layer(weight, bias)
            return kept[self](x)
        else:
            return onednn.convolve(x, weight.to(working_dtype(x)), bias.to(working_dtype(x)), self.stride, relu, plus)
        y = y if plus is None else y.add_(plus)
        return y.relu_() if relu else y

    def _is_fused(self, x: Tensor, plus: Tensor | None) -> bool:
        """Never in fp32, which keeps to the operations that every tool of torch can trace and differentiate."""
        traced = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, plus, self.weight))
        return self.precision != "fp32" and x.is_cpu and not traced and onednn.is_available(working_dtype(x))
