"""Speed that depends on how long a network will be used, not on its arithmetic."""

import torch
from torch import nn

from fire_train.networks.cuda.compiled import compile_blocks
from fire_train.networks.cuda.graphs import Replayed
from fire_train.networks.lama import network as lama
from fire_train.networks.restormer import network as restormer
from fire_train.networks.restormer.ops import triton_works
from fire_train.runtime import fast_paths

CALLS_TO_RECORD = 8
CALLS_TO_COMPILE_TRAINING = 1000
CALLS_TO_COMPILE_INFERENCE = 20_000


def accelerate(network: nn.Module, device: torch.device | str, calls: int, training: bool) -> None:
    """Switches on whatever pays for itself within `calls` forward calls of one shape.

    That is CUDA graphs, and for long runs compiled blocks. Neither gains anything on a CPU. Other networks than ours
    are left alone: a graph would freeze whatever they do in Python.
    """
    device = torch.device(device)
    if device.type != "cuda" or calls < CALLS_TO_RECORD or not fast_paths.allowed:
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
        changed = worth_compiling and triton_works(device) and compile_blocks(blocks, compiled, training)
        if changed or getattr(vars(module).get(recorded), "training", None) != training:
            setattr(module, recorded, Replayed(module, recorded, parts, training))
