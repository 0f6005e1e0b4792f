"""Speed that depends on the process and on how long a network will be used, not on its arithmetic."""

import ctypes
import platform

import torch
from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_process(device: torch.device | str) -> None:
    """Process-wide settings, for a program's entry point to call once."""
    if torch.device(device).type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default glibc gives each large tensor back to the kernel, and every step faults its pages in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def accelerate(network: nn.Module, device: torch.device | str, calls: int, training: bool) -> None:
    """Switches on whatever pays for itself within `calls` forward calls of one shape."""
