"""The steps of a Restormer block that touch its large NHWC activations. Weights come in the parameters' precision."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fire_train.restorers import restormer_plain

_triton_works: bool | None = None


def triton_works(device: torch.device) -> bool:
    """Triton may be missing, or lack the C compiler, headers or GPU that it needs. Trying is the only sure test."""
    global _triton_works
    if _triton_works is None:
        x = torch.ones(1, 1, 1, 48, device=device)
        try:
            from fire_train.restorers import restormer_cuda

            restormer_cuda.layer_norm(x, x, x, 1.0)
            _triton_works = True
        except Exception as error:
            warnings.warn(f"Triton does not work here, so the networks run slower: {error}", stacklevel=2)
            _triton_works = False
    return _triton_works


def _backend(x: Tensor) -> Any:
    if not (x.is_cuda and x.dtype != torch.float64 and triton_works(x.device)):
        return restormer_plain
    from fire_train.restorers import restormer_cuda

    return restormer_cuda


def _eager_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return (_backend(x) if _eager_inference() else restormer_plain).layer_norm(x, weight, bias, eps)


def products_and_values(x: Tensor, pointwise: Tensor, depthwise: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """For q, k, v = depthwise(pointwise(x)): q^T k (batch, heads, d, d), squared norms (batch, 2, heads, d), v."""
    return _backend(x).products_and_values(x, pointwise, depthwise, heads)


def gated_features(x: Tensor, pointwise: Tensor, depthwise: Tensor) -> Tensor:
    """gelu(a) * b, from a, b = depthwise(pointwise(x))."""
    return _backend(x).gated_features(x, pointwise, depthwise)


def add_product(residual: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """residual + x @ matrix, with one matrix or one per sample. Without autograd it may overwrite `residual`."""
    if matrix.dim() == 2:
        rows, total = x.flatten(0, 2), residual.view(-1, residual.shape[3])
        total = total.addmm_(rows, matrix) if _eager_inference() else total.addmm(rows, matrix)
        return total.view_as(residual)
    if _eager_inference():
        return residual.view(len(x), -1, residual.shape[3]).baddbmm_(x.flatten(1, 2), matrix).view_as(residual)
    runs = _backend(x).in_runs(x)
    matrices = matrix[:, None].expand(-1, len(runs) // len(x), -1, -1).flatten(0, 1)
    return residual + torch.bmm(runs, matrices).view_as(residual)
