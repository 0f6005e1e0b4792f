"""Speed that depends on the process and on how long a network will be used, not on its arithmetic."""

import ctypes
import platform
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fire_train.networks.cuda.graphs import Replayed
from fire_train.networks.lama import network as lama
from fire_train.networks.restormer import network as restormer
from fire_train.networks.restormer.ops import triton_works

CALLS_TO_RECORD = 8
CALLS_TO_COMPILE_TRAINING = 1000
CALLS_TO_COMPILE_INFERENCE = 20_000
MAX_COMPILED_SHAPES = 2

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_process(device: torch.device | str) -> None:
    """Process-wide settings, for a program's entry point to call once."""
    if torch.device(device).type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default glibc gives each large tensor back to the kernel, and every step faults its pages in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves all blocks of one width and size."""
    from torch._dynamo import config

    # The compiler advises TF32, which would cost the fp32 steps their precision, and warns of its own deprecations.
    warnings.filterwarnings("ignore", module=r"torch\._inductor")
    config.recompile_limit = max(config.recompile_limit, 64)
    config.suppress_errors = True  # a block that does not compile runs as it is
    return torch.compile(function, dynamic=False)


class Compiled:
    """Stands in for a block's method. It compiles for the first shapes that come, and runs others as they are."""

    def __init__(self, block: nn.Module, name: str, with_gradient: bool) -> None:
        self.block, self.name, self.with_gradient = block, name, with_gradient
        self.shapes: set[Hashable] = set()

    def __call__(self, x: Tensor, *others: Any) -> Any:
        function = getattr(type(self.block), self.name)
        if x.is_cuda and x.requires_grad == self.with_gradient:
            if len(self.shapes) < MAX_COMPILED_SHAPES:
                self.shapes.add((x.shape, x.dtype))
            if (x.shape, x.dtype) in self.shapes:
                function = _compiled(function)
        return function(self.block, x, *others)


def _compile(blocks: list[nn.Module], name: str, training: bool) -> bool:
    """Tells whether that changed anything."""
    with_gradient = training and any(p.requires_grad for block in blocks for p in block.parameters())
    new = [block for block in blocks if getattr(vars(block).get(name), "with_gradient", None) != with_gradient]
    for block in new:
        setattr(block, name, Compiled(block, name, with_gradient))
    return bool(new)


def accelerate(network: nn.Module, device: torch.device | str, calls: int, training: bool) -> None:
    """Switches on whatever pays for itself within `calls` forward calls of one shape.

    That is CUDA graphs, and for long runs compiled blocks. Neither gains anything on a CPU. Other networks than ours
    are left alone: a graph would freeze whatever they do in Python.
    """
    device = torch.device(device)
    if device.type != "cuda" or calls < CALLS_TO_RECORD:
        return
    worth_compiling = calls >= (CALLS_TO_COMPILE_TRAINING if training else CALLS_TO_COMPILE_INFERENCE)
    parts: list[nn.Module]
    for module in network.modules():
        if isinstance(module, restormer.Restormer):
            compiled, recorded, parts = "forward", "forward", [module]
        elif isinstance(module, lama.LaMa):
            compiled, recorded, parts = "add", "encode", [*module.encoder, *module.trunk]
        else:
            continue
        blocks: list[nn.Module] = [b for b in module.modules() if isinstance(b, restormer.Block | lama.Block)]
        changed = worth_compiling and triton_works(device) and _compile(blocks, compiled, training)
        if changed or getattr(vars(module).get(recorded), "training", None) != training:
            setattr(module, recorded, Replayed(module, recorded, parts, training))
