"""Layers that fold BatchNorm into their weights, and keep the result while they are frozen."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def tensor_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live parameter and buffer tables: reading these is ten times as quick as walking the modules again."""
    return [table for part in module.modules() for table in (part._parameters, part._buffers) if table]


def tensors_in(tables: Iterable[dict[str, Any]]) -> list[Tensor]:
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def frozen_state(tensors: list[Tensor]) -> Hashable | None:
    """A value that changes whenever the tensors do, or None if they could change unseen.

    Fused optimisers and inference tensors do not count their writes, so whatever can be trained is never frozen.
    Like autograd, this cannot see a write through `.data`.
    """
    if any(t.requires_grad or t.grad is not None or t.is_inference() for t in tensors):
        return None
    return tuple([(t.data_ptr(), t._version) for t in tensors])


def affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and shift of a BatchNorm that uses its stored statistics."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


class Folded:
    """The tensors that a layer computes from its modules' own. Copies and pickles start empty."""

    def __init__(self, *modules: nn.Module) -> None:
        self._tables = [table for module in modules for table in tensor_tables(module)]
        self._kept: dict[torch.dtype, Any] = {}
        self._state: Hashable | None = None
        self._sources: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": {}, "_state": None, "_sources": []}

    @property
    def keeps(self) -> bool:
        """Whether what was last folded serves later calls too."""
        return self._state is not None

    def get(self, fold: Any, dtype: torch.dtype) -> Any:
        tensors = tensors_in(self._tables)
        state = frozen_state(tensors)
        if state != self._state:
            # Holding the sources' memory keeps a new tensor from taking over an old one's address.
            self._kept, self._state, self._sources = {}, state, [t.detach() for t in tensors] if state else []
        if state is None:
            return fold(dtype)
        if dtype not in self._kept:
            with torch.inference_mode(False):
                self._kept[dtype] = fold(dtype)
        return self._kept[dtype]
