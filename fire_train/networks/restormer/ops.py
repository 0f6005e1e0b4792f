"""The steps of a Restormer block that touch its large NHWC activations. Weights come in the parameters' precision."""

from typing import Any

import torch
from torch import Tensor

from fire_train.networks.cuda.trials import check_close, own_autograd
from fire_train.networks.layout import on_gpu
from fire_train.networks.restormer import plain as restormer_plain
from fire_train.runtime import fast_paths
from fire_train.runtime.devices import uses_bf16

_tried_dtypes: list[torch.dtype] = []


def triton_works(device: torch.device) -> bool:
    """Whether the kernels run here, and agree with the plain operations on the CPU. Triton may be missing, or lack the
    C compiler, headers or GPU that it needs, so trying is the only sure test."""
    if not _tried_dtypes and fast_paths.usable(fast_paths.KERNELS):
        dtypes = [torch.float32, torch.bfloat16] if uses_bf16("auto", device) else [torch.float32]
        try:
            from fire_train.networks.cuda import restormer as restormer_cuda

            exact = _trial(restormer_plain, torch.device("cpu"), torch.float32)
            for dtype in dtypes:
                found, plain = (_trial(backend, device, dtype) for backend in (restormer_cuda, restormer_plain))
                for ours, theirs, wanted in zip(found, plain, exact, strict=True):
                    check_close(ours, wanted, plain=theirs)
            _tried_dtypes.extend(dtypes)
            fast_paths.passed.add(fast_paths.KERNELS)
        except Exception as error:
            fast_paths.give_up(fast_paths.KERNELS, error)
    return fast_paths.usable(fast_paths.KERNELS)


def _trial(backend: Any, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Each operation's output, and their gradients, free of whatever autograd settings the caller is under."""
    with torch.inference_mode(False), torch.enable_grad(), own_autograd(device):
        generator, shapes = torch.Generator().manual_seed(0), ((2, 24, 20, 32), (96, 32), (96, 1, 3, 3))
        leaves = [(0.3 * torch.randn(shape, generator=generator)).to(device).requires_grad_() for shape in shapes]
        x, pointwise, depthwise = leaves[0].to(dtype), *leaves[1:]
        outputs = [
            *backend.products_and_values(x, pointwise, depthwise, 2),
            backend.gated_features(x, pointwise, depthwise),
        ]
        gradients = torch.autograd.grad(torch.stack([t.float().norm() for t in outputs]).log().sum(), leaves)
        with torch.no_grad():
            return [*outputs, *gradients, backend.layer_norm(x, pointwise[0], pointwise[1], 1e-5)]


def _backend(x: Tensor) -> Any:
    if not (on_gpu(x) and triton_works(x.device) and x.dtype in _tried_dtypes):
        return restormer_plain
    from fire_train.networks.cuda import restormer as restormer_cuda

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
