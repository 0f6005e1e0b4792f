"""Reading a user's blur kernels."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fire_train.config.degradations import DegradationOptions
from fire_train.config.operators import MAX_KERNEL_SIZE, KernelsOptions, MixtureOptions
from fire_train.degradations.kernel_cleaning import Tell, cleaned
from fire_train.degradations.kernel_text import text_matrix
from fire_train.errors import FireTrainError, some
from fire_train.images.files import open_image, planes_of
from fire_train.images.planes import Plane
from fire_train.runtime.terminal import say

MAX_FILE_BYTES, MAX_TEXT_BYTES = 256_000_000, 32_000_000
TEXT = (".txt", ".csv", ".tsv", ".dat", ".dlm")
SUFFIXES = (".npy", ".npz", ".mat", *TEXT, ".png", ".tif", ".tiff", ".bmp", ".pgm", ".jpg", ".jpeg")
USUAL_NAMES = ("psf", "psfs", "kernel", "kernels")

_say_once = cache(say)


def with_kernel_values(options: DegradationOptions) -> DegradationOptions:
    """`options` with each kernel file replaced by its values."""
    if isinstance(options, MixtureOptions):
        return options.model_copy(update={"of": [with_kernel_values(part) for part in options.of]})
    if not isinstance(options, KernelsOptions) or not options.kernel:
        return options
    # Not in natural order: a run's samples depend on the order that it began with.
    files = [path for source in options.kernel for path in sorted(_files(source))]
    values = [kernel.tolist() for path in files for kernel in read_kernels(path)]
    return KernelsOptions.check({**options.plain(), "kernel": [], "values": values}, under="degradation")


def named_kernels(source: Path) -> list[tuple[str, np.ndarray]]:
    """The kernels of a file or folder in natural order, each named after its file and its place in a stack."""
    files = sorted(_files(source), key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))
    stems, named = Counter(path.stem for path in files), []
    for path in files:
        name, kernels = path.stem if stems[path.stem] == 1 else path.name, list(read_kernels(path))
        named += [(f"{name} {n}" if kernels[1:] else name, kernel) for n, kernel in enumerate(kernels, 1)]
    return named


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = [path for path in source.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != "."]
    if not files:
        raise FireTrainError(f"{source} holds no kernels. They end in {', '.join(SUFFIXES)}.")
    return files


def read_kernels(path: Path) -> Iterator[np.ndarray]:
    """The kernels in one file, each summing to 1: one matrix, a stack of them, or a MATLAB cell array."""

    def tell(what: str) -> None:
        _say_once(f"{path.name}: {what}")

    try:
        _check_bytes(path.stat().st_size, MAX_TEXT_BYTES if path.suffix.lower() in TEXT else MAX_FILE_BYTES)
        arrays = [np.asarray(array).astype(np.float64, casting="same_kind") for array in _arrays(path, tell)]
        if not arrays:
            raise ValueError("it is empty")
    except FireTrainError:
        raise
    except Exception as error:  # damaged bytes can make a parser raise anything
        raise FireTrainError(
            f"Cannot read a kernel from {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    for kernel in arrays:
        if kernel.ndim != 2 or not kernel.size:
            raise FireTrainError(f"The kernel in {path} has shape {kernel.shape}. Give a matrix.")
        if not np.isfinite(kernel).all() or (kernel := cleaned(kernel, tell)).sum() <= 0:
            raise FireTrainError(
                f"The kernel in {path} must be finite and have a positive sum, but its sum is {kernel.sum():g}."
            )
        if max(kernel.shape) > MAX_KERNEL_SIZE:
            raise FireTrainError(
                f"The light of the kernel in {path} spreads over {max(kernel.shape)} pixels, and at most "
                f"{MAX_KERNEL_SIZE} are possible. Reduce the image and the kernel alike."
            )
        yield kernel / kernel.sum()


def _check_bytes(size: int, most: int = MAX_FILE_BYTES) -> None:
    if size > most:
        raise ValueError(f"it holds more than {most:,} bytes")


def _arrays(path: Path, tell: Tell) -> list[np.ndarray]:
    suffix = path.suffix.lower()
    if suffix in TEXT:
        return [text_matrix(path.read_bytes())]
    if suffix == ".npy":
        return _unstack(np.load(path, mmap_mode="r"))
    if suffix == ".npz":
        with np.load(path) as archive:
            _check_bytes(sum(member.file_size for member in archive.zip.infolist()))
            return _unstack(_the_variable(dict(archive)))
    if suffix == ".mat":
        return _matlab(path)
    with open_image(path) as image:
        _check_bytes(image.nbytes)
        kernels = [_visible(plane, tell) for plane in planes_of(image)]
    if image.axes != "Z":
        return kernels
    focus = int(np.argmax([np.square(kernel - np.median(kernel)).sum() for kernel in kernels]))
    tell(f"this is a z-stack of {len(kernels)} planes, and the one in focus, number {focus + 1}, is the kernel.")
    return [kernels[focus]]


def _visible(plane: Plane, tell: Tell) -> np.ndarray:
    gray = plane.pixels.mean(axis=2, dtype=float)
    if plane.alpha is None or not np.ptp(plane.alpha):
        return gray
    cover = plane.alpha / plane.alpha.max()
    if np.ptp(gray[cover > 0]) <= 0.02 * gray.max() or np.allclose(gray, cover * gray.max(), atol=0.02 * gray.max()):
        tell("the kernel is read from the alpha channel.")
        return cover
    if np.isin(cover, (0, 1)).all():
        return gray * cover
    raise ValueError("both its colour and its alpha vary, and either may be the kernel. Save it without transparency")


def _matlab(path: Path) -> list[np.ndarray]:
    """Version 7.3 is HDF5 with the axes reversed, and a cell there is a reference to another array."""
    import h5py
    from scipy.io import loadmat

    if not h5py.is_hdf5(path):
        array = _the_variable({name: value for name, value in loadmat(path).items() if not name.startswith("__")})
        return list(array.T.flat) if array.dtype == object else _unstack(array)
    with h5py.File(path) as file:
        stored = _the_variable(
            {
                name: item
                for name, item in file.items()
                if isinstance(item, h5py.Dataset) and item.attrs.get("MATLAB_class") != b"char"
            }
        )
        _check_bytes(stored.nbytes)
        if stored.dtype != object:
            return _unstack(stored[()].T)
        cells = [file[reference] for reference in stored[()].flat]
        _check_bytes(sum(cell.nbytes for cell in cells))
        return [cell[()].T for cell in cells]


def _the_variable(variables: dict[str, Any]) -> Any:
    """Single numbers and text are notes on the kernel."""
    found = [name for name, value in variables.items() if value.size > 1 or value.dtype == object]
    found = [name for name in found if name.lower() in USUAL_NAMES] or found
    if len(found) != 1:
        raise ValueError(f"it must hold one array, or one that is named psf, but holds {some(found) or 'none'}")
    return variables[found[0]]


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
