"""This process as the operating system sees it: its signals and its memory."""

import atexit
import ctypes
import gc
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# SLURM's --signal usually sends the last, which Windows does not have.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4


def prepare_process() -> None:
    """Keep freed memory for reuse, for as long as the process lives. The command line does; a notebook should not.

    By default glibc gives each large tensor back to the kernel, and every step faults its pages in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MXFAST, 0)  # or small freed blocks would keep the large ones around them from merging


@contextmanager
def importing() -> Iterator[None]:
    """Modules stay for good, yet the garbage collector would walk through them again and again, and at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _release_triton() -> None:
    """Its bindings report a leak for each object that is still frozen at the exit."""
    if "triton" in sys.modules:
        gc.unfreeze()


def is_out_of_memory(error: BaseException) -> bool:
    """On any device. Only CUDA's allocator has a class of its own for it."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
