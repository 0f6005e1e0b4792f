"""Which of the fast paths on a GPU may run, and what became of each in this process.

Each must first reproduce the plain operations on the device. One that does not, or that fails, stays off.
"""

import warnings

KERNELS, GRAPHS, COMPILED = ALL = ("Triton kernels", "CUDA graphs", "compiled blocks")

allowed = True
passed: set[str] = set()
failed: dict[str, str] = {}  # with the reason


def usable(name: str) -> bool:
    return allowed and name not in failed


def give_up(name: str, error: Exception) -> None:
    failed[name] = f"{type(error).__name__}: {error!s:.500}"
    warnings.warn(f"Running slower, without {name}, which do not work here. {failed[name]}", stacklevel=2)
