"""Reading a user's blur kernels."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fire_train.config.degradations import MAX_KERNEL_SIZE, DegradationOptions, KernelsOptions, MixtureOptions
from fire_train.errors import FireTrainError, some
from fire_train.images import read_pixels

MAX_FILE_BYTES = 32_000_000
TEXT = (".txt", ".csv", ".tsv", ".dat", ".dlm")
SUFFIXES = (".npy", ".mat", *TEXT, ".png", ".tif", ".tiff", ".bmp", ".pgm", ".jpg", ".jpeg")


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
        yield kernel / kernel.sum()


def _arrays(path: Path) -> list[np.ndarray]:
    suffix = path.suffix.lower()
    if suffix in TEXT:
        return [_text_matrix(path.read_text("utf-8-sig"))]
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


def _text_matrix(text: str) -> np.ndarray:
    """Numbers between spaces, tabs, commas or semicolons. Beside tabs or semicolons, a comma is a decimal point."""
    lines = [line.strip(" \t,;") for line in text.splitlines() if not line.startswith(("# ", "% "))]
    delimiter = next((mark for mark in ";\t," if any(mark in line for line in lines)), None)
    with warnings.catch_warnings(action="ignore"):
        return np.loadtxt(
            [line if delimiter == "," else line.replace(",", ".") for line in lines],
            delimiter=delimiter,
            comments=None,  # a spreadsheet's #N/A must be an error
            quotechar='"',
            ndmin=2,
        )
