"""Convolutions for solving on an x86 CPU: fused with what follows them, and in int8. They pass no gradients.

These are the operations that `torch.compile` would emit, without its half minute of compiling.
"""

from functools import partial

import torch
from torch import Tensor

from fire_train.networks.layout import to_nchw, to_nhwc, working_dtype

LARGEST_WEIGHT = 63  # without VNNI instructions, two products of a larger one could overflow 16 bits
ZERO = 128  # the byte that stands for an activation of 0
SAMPLED = 7  # pixels apart
HIGHEST_PEAK = 16  # over the root mean square. Photos stay below 10; a hot pixel would leave the rest a few steps
LEAST_NOISE = 0.005  # a cleaner measurement of a flat or dark scene shows the rounding: 0.2 dB at a noise of 0.001
INT8 = "int8"  # the key in a network's memory that allows it


def is_available(dtype: torch.dtype = torch.float32) -> bool:
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and (dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported())


def convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: int, relu: bool, plus: Tensor | None) -> Tensor:
    """In one pass over the memory. Autocast does not know this operation, so its operands are cast here."""
    x, weight, bias = (each.to(working_dtype(x)) for each in (x, weight, bias))
    convolution = torch.ops.mkldnn._convolution_pointwise
    layer = weight, bias, [(weight.shape[2] - 1) // 2] * 2, [stride] * 2, [1, 1], 1
    if plus is None:
        return convolution(x, *layer, "relu" if relu else "none", [], "")
    return convolution.binary(x, plus.to(x.dtype), *layer, "add", None, "relu" if relu else None, [], None)


class Int8Layer:
    """A 3 x 3 convolution and its ReLU. It takes one image, and rounds it by its own range."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.steps = weight.abs().amax((1, 2, 3)).clamp_min(1e-30) / LARGEST_WEIGHT
        whole = rounded_keeping_sums(weight.flatten(2) / self.steps[:, None, None]).view(weight.shape)
        self.bias, self.zeros, self.geometry = bias, torch.zeros(len(weight), dtype=torch.long), (*[[1, 1]] * 3, 1)
        self.exact = partial(convolve, weight=weight, bias=bias, stride=1, relu=True, plus=None)
        self.packed = torch.ops.onednn.qconv_prepack(whole.to(torch.int8), self.steps, 1, ZERO, *self.geometry, None)

    def __call__(self, x: Tensor) -> Tensor:
        values = to_nhwc(x)
        lowest, highest = map(float, values.aminmax())
        peak, sample = max(-lowest, highest), values[:, ::SAMPLED, ::SAMPLED]
        if not 0 < peak < HIGHEST_PEAK * sample.square().mean().sqrt():
            return self.exact(x)
        step = peak / (ZERO - 1)
        rounded = torch.add(ZERO + 0.5, values, alpha=1 / step).to(torch.uint8)
        operands = to_nchw(rounded), step, ZERO, self.packed, self.steps, self.zeros, self.bias
        return torch.ops.onednn.qconv_pointwise(*operands, *self.geometry, 1, 0, torch.float32, "relu", [], "")


def rounded_keeping_sums(taps: Tensor) -> Tensor:
    """The nearest whole numbers whose sums along the last axis are the rounded sums of `taps`.

    Neighbouring pixels are alike, so a filter's sum matters most. Rounding each tap alone cost up to 0.1 dB.
    """
    down = taps.floor()
    ranks = (down - taps).argsort(-1).argsort(-1)
    return down + (ranks < (taps - down).sum(-1, keepdim=True).round())
