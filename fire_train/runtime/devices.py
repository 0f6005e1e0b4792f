"""What the hardware offers: its kind, its precision and its memory."""

import os
import resource
from pathlib import Path

import psutil
import torch

from fire_train.errors import FireTrainError


def device_type(accelerator: str) -> str:
    if accelerator == "cuda" and not torch.cuda.is_available():
        raise FireTrainError(
            "accelerator=cuda, but torch finds no CUDA device. Check the driver, or use accelerator=cpu."
        )
    return "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def uses_bf16(precision: str, device: torch.device) -> bool:
    """`auto` takes bf16 only where there are instructions for it: emulated, it is slower than fp32."""
    if precision not in ("auto", "bf16", "fp32"):
        raise FireTrainError(f"precision is auto, bf16 or fp32, not {precision}.")
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def free_memory(device: torch.device, processes: int = 1) -> int:
    """The bytes that this process may still take, when `processes` like it share the machine."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total) - torch.cuda.memory_allocated(device)
        return min(free + idle, allowed)
    used = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().available // processes]
    limits += [limit // processes - used.rss for limit in _group_limits()]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", used.rss))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - taken)
    return min(limits)


def _group_limits() -> list[int]:
    """The memory limits of the container or SLURM job that this process is in."""
    groups, root = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    paths = (
        [Path(line.split(":", 2)[2].lstrip("/")) for line in groups.read_text().splitlines()] if groups.exists() else []
    )
    folders = {folder for path in paths for folder in (path, *path.parents)}
    files = [
        file
        for folder in folders
        for file in (root / folder / "memory.max", root / "memory" / folder / "memory.limit_in_bytes")
    ]
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return limits + [
        int(megabytes) * 2**20 for megabytes in [os.environ.get("SLURM_MEM_PER_NODE", "0")] if int(megabytes)
    ]
