"""What the networks share: activations laid out as (batch, height, width, channels), in one working precision."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.checkpoint import checkpoint


def working_dtype(x: Tensor) -> torch.dtype:
    """The caller's autocast precision. The networks cast by hand, as autocast would send their norms through fp32."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def embedded(first_layer: Callable[..., Tensor], pixels: Tensor, *others: Any) -> Tensor:
    """Features in the working precision, from pixels in their own. Rounded pixels cost up to 0.7 dB on a dim scene."""
    dtype = working_dtype(pixels)
    with torch.autocast(pixels.device.type, enabled=False):
        return first_layer(pixels, *others).to(dtype)


def on_gpu(x: Tensor) -> bool:
    """Whether the fast paths for CUDA apply to `x`."""
    return x.is_cuda


def needs_gradient(*operands: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in operands)


def runs_eagerly_on_cpu(*operands: Tensor) -> bool:
    """Whether operations that torch cannot record, transform or differentiate forwards may take these tensors."""
    if not operands[0].is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not torch._C._are_functorch_transforms_active() and all(unpack_dual(x).tangent is None for x in operands)


def to_nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def as_filters(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format=torch.channels_last)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return to_nhwc(F.conv2d(to_nchw(x), as_filters(weight, x.dtype), bias, **options))


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Repeats the last row and column of an NCHW image."""
    rows, columns = (-size % multiple for size in x.shape[-2:])
    return F.pad(x, (0, columns, 0, rows), mode="replicate") if rows or columns else x


def run_block(block: nn.Module, *inputs: Any, recompute: bool) -> Any:
    if recompute and torch.is_grad_enabled():
        return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
    return block(*inputs)
