"""Convolutions that commute with quarter turns of the image (Cohen and Welling 2016).

Features come in groups of four, one for each turn of a filter. The work is that of a plain convolution, but there are
a quarter of the weights, and what is learned from one edge holds for the edge in four directions.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TURNS = 4

Kept = dict[Any, Tensor]  # holds each layer's whole filters, so that a solve makes them once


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

    def forward(self, x: Tensor, kept: Kept) -> Tensor:
        if self.weight not in kept:
            with torch.enable_grad():  # a later call of this solve may need the gradients that this one does not
                kept[self.weight] = self.filters()
                kept[self.bias] = self.bias if self.pixels == "out" else self.bias.repeat_interleave(TURNS)
        if self.enlarges:
            return functional.conv_transpose2d(x, kept[self.weight], kept[self.bias], self.stride)
        return functional.conv2d(x, kept[self.weight], kept[self.bias], self.stride, (self.weight.shape[2] - 1) // 2)
