"""What the hardware offers: its kind, its precision and its memory."""

import os
from pathlib import Path

import psutil
import torch

from fire_train.errors import FireTrainError
from fire_train.runtime.process import is_out_of_memory
from fire_train.runtime.terminal import say

OTHER_WHEELS = (
    "PyPI's torch needs a driver for CUDA 13 and a card of compute capability 7.5 or more. For older ones, run\n"
    "  pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
)


def device_type(accelerator: str) -> str:
    """`auto` never takes an Apple GPU, on which nothing has been run."""
    if accelerator == "mps" and not torch.backends.mps.is_available():
        raise FireTrainError("accelerator=mps, but torch finds no Apple GPU. Use accelerator=cpu.")
    if accelerator in ("cpu", "mps"):
        return accelerator
    if torch.cuda.is_available():
        return "cuda"
    if accelerator == "cuda":
        raise FireTrainError(f"accelerator=cuda, but torch finds no CUDA device that it can use.\n{OTHER_WHEELS}")
    if torch.cuda.device_count():  # this asks the driver directly, however old it is
        say(f"Running on the CPU, because torch cannot use this machine's GPU.\n{OTHER_WHEELS}")
    return "cpu"


def start_gpu(device: torch.device) -> None:
    """Run one kernel, since torch offers a card for which it has no code. TF32 goes off, so that fp32 means fp32."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        taken = is_out_of_memory(error) or "busy" in str(error)
        advice = "Another program may be holding it: see nvidia-smi." if taken else OTHER_WHEELS
        raise FireTrainError(
            f"torch cannot run on {device}: {str(error).splitlines()[0]}\n{advice}\nOr use accelerator=cpu."
        ) from error
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def uses_bf16(precision: str, device: torch.device) -> bool:
    """`auto` takes bf16 only where there are instructions for it: emulated, it is slower than fp32."""
    if precision not in ("auto", "bf16", "int8", "fp32"):
        raise FireTrainError(f"precision is auto, bf16, int8 or fp32, not {precision}.")
    if device.type != "cuda":
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return precision == "bf16" or (precision == "auto" and native)
    if not (native := torch.cuda.get_device_capability(device) >= (8, 0)) and precision == "bf16":
        raise FireTrainError(f"The {torch.cuda.get_device_name(device)} has no bf16. Leave precision out, for fp32.")
    return native and precision in ("auto", "bf16")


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
    if hasattr(psutil, "RLIMIT_AS"):  # Windows has no ulimit, and macOS does not enforce these
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := psutil.Process().rlimit(kind)[0]) != psutil.RLIM_INFINITY:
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
