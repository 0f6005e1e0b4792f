"""Reading a user's blur kernels."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from fire_train.config.degradations import MAX_KERNEL_SIZE, DegradationOptions, KernelsOptions, MixtureOptions
from fire_train.degradations.kernel_text import text_matrix
from fire_train.errors import FireTrainError, some
from fire_train.images.files import read_pixels
from fire_train.runtime.terminal import say

MAX_FILE_BYTES = 32_000_000
TEXT = (".txt", ".csv", ".tsv", ".dat", ".dlm")
SUFFIXES = (".npy", ".mat", *TEXT, ".png", ".tif", ".tiff", ".bmp", ".pgm", ".jpg", ".jpeg")
SMALLEST_MEASURED = 9  # a smaller kernel has no room for a background around it
LEAST_BACKGROUND = 0.01  # of the sum

_say_once = cache(say)


def with_kernel_values(options: DegradationOptions) -> DegradationOptions:
    """`options` with each kernel file replaced by its values."""
    if isinstance(options, MixtureOptions):
        return options.model_copy(update={"of": [with_kernel_values(part) for part in options.of]})
    if not isinstance(options, KernelsOptions) or not options.kernel:
        return options
    values = [kernel.tolist() for source in options.kernel for path in _files(source) for kernel in read_kernels(path)]
    return KernelsOptions.check({**options.plain(), "kernel": [], "values": values}, under="degradation")


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = sorted(path for path in source.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    if not files:
        raise FireTrainError(f"{source} holds no kernels. They end in {', '.join(SUFFIXES)}.")
    return files


def read_kernels(path: Path) -> Iterator[np.ndarray]:
    """The kernels in one file, each summing to 1: one matrix, a stack of them, or a MATLAB cell array."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        arrays = [np.asarray(array).astype(np.float64, casting="same_kind") for array in _arrays(path)]
    except FireTrainError:
        raise
    except Exception as error:  # damaged bytes can make a parser raise anything
        raise FireTrainError(
            f"Cannot read a kernel from {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    for kernel in arrays:
        if kernel.ndim != 2 or not 0 < min(kernel.shape) <= max(kernel.shape) <= MAX_KERNEL_SIZE:
            raise FireTrainError(
                f"The kernel in {path} has shape {kernel.shape}. Give a matrix of at most {MAX_KERNEL_SIZE} a side."
            )
        if not np.isfinite(kernel).all() or kernel.sum() <= 0:
            raise FireTrainError(
                f"The kernel in {path} must be finite and have a positive sum, but its sum is {kernel.sum():g}."
            )
        level = _background(kernel)
        if LEAST_BACKGROUND < (share := level * kernel.size / kernel.sum()) < 1:
            _say_once(f"{path.name}: an even background, {share:.0%} of the kernel's sum, is taken off.")
            kernel = kernel - level
        yield kernel / kernel.sum()


def _background(kernel: np.ndarray) -> float:
    """The level that a measured point stands on, such as a camera's offset, or 0.

    A blur's own tail falls from the middle of an edge to the corners, or has dark rings, and a background does
    neither. The highest and lowest patches are ignored, since a motion path may end in one.
    """
    if min(kernel.shape) < SMALLEST_MEASURED:
        return 0.0
    depth = max(2, min(kernel.shape) // 8)
    rows, columns = (
        (slice(depth), slice(side // 2 - depth, side // 2 + depth), slice(-depth, None)) for side in kernel.shape
    )
    patches = np.array([[kernel[row, column].mean() for column in columns] for row in rows])
    corners, middles = np.sort(patches[::2, ::2].flat), np.sort(patches.flat[1::2])
    level, fall = float(np.median([*corners, *middles])), abs(middles[2] - corners[1])
    even = fall < min(0.3 * level, 0.1 * (kernel.max() - level)) and np.quantile(kernel, 0.05) > 0.4 * level
    return level if even else 0.0


def _arrays(path: Path) -> list[np.ndarray]:
    suffix = path.suffix.lower()
    if suffix in TEXT:
        return [text_matrix(path.read_bytes())]
    if suffix == ".npy":
        return _unstack(np.load(path, mmap_mode="r"))
    if suffix != ".mat":
        return [read_pixels(path).mean(axis=2)]
    from scipy.io import loadmat

    found = {name: value for name, value in loadmat(path).items() if not name.startswith("__") and value.size > 1}
    if len(found) != 1:
        raise ValueError(f"it must hold one matrix or cell array, but holds {some(found) or 'none'}")
    (array,) = found.values()
    return list(array.flat) if array.dtype == object else _unstack(array)


def _unstack(array: np.ndarray) -> list[np.ndarray]:
    """A stack of square kernels may be (count, side, side) or, as MATLAB has it, (side, side, count)."""
    array = np.atleast_2d(array.squeeze()) if array.ndim != 2 else array
    if array.ndim != 3:
        return [array]
    first, second, third = array.shape
    if (first == second) == (second == third):
        raise ValueError(
            f"its shape {array.shape} does not show which axis counts the kernels. Save one kernel per file"
        )
    return list(array if second == third else np.moveaxis(array, 2, 0))
