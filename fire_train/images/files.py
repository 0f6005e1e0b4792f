"""Image files to pixels and back: the one reader that every command uses."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fire_train.errors import FireTrainError
from fire_train.images.levels import Span, check_range, to_unit, white_of
from fire_train.images.photos import Photo, encode_photo
from fire_train.images.planes import BadImage, ImageFile, Plane, as_type
from fire_train.images.tiffs import Tiff
from fire_train.runtime.files import replacing

MAX_FILE_BYTES = 2_000_000_000
TIFF = (".tif", ".tiff")


class NamedImage(NamedTuple):
    name: str
    pixels: np.ndarray  # float32, H x W x 3, RGB in [0, 1]


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # damaged bytes can make a parser raise nearly anything
        raise BadImage("it is cut short, damaged or not an image") from error


def parse(file: IO[bytes]) -> ImageFile:
    """Reads the headers alone. The content decides the format, and not the file's name."""
    with _parsing():
        kind = Tiff if file.read(2) in (b"II", b"MM") else Photo
        file.seek(0)
        image = kind(file)
    if image.nbytes > MAX_FILE_BYTES:
        raise BadImage(f"its pixels are over the limit of {MAX_FILE_BYTES // 10**9} GB; split the stack")
    return image


def pixels_of(image: ImageFile, number: int) -> np.ndarray:
    """One plane's upright pixels as stored: uint8, uint16 or float32, H x W x 1 or RGB, without alpha."""
    with _parsing():
        pixels = image.pixels(number)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise BadImage("it holds NaN or infinite values")
    return pixels


def planes_of(image: ImageFile) -> Iterator[Plane]:
    for number in range(image.count):
        with _parsing():
            plane = Plane(pixels_of(image, number), image.alpha(number))
        yield plane


def decode(data: bytes) -> list[np.ndarray]:
    """The pixels of every plane."""
    image = parse(io.BytesIO(data))
    return [pixels_of(image, number) for number in range(image.count)]


@contextmanager
def _open(path: str | Path) -> Iterator[IO[bytes]]:
    try:
        with Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise FireTrainError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**9} GB for an image file.")
            yield file
    except OSError as error:
        raise FireTrainError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_bytes(path: str | Path) -> bytes:
    with _open(path) as file:
        return file.read()


@contextmanager
def open_image(path: str | Path) -> Iterator[ImageFile]:
    """Within it, a fault of the file is an error that names the file."""
    try:
        with _open(path) as file:
            yield parse(file)
    except BadImage as error:
        raise FireTrainError(f"Cannot read the image {path}: {error}.") from error


def read_pixels(path: str | Path, number: int = 0) -> np.ndarray:
    """The pixels of one plane, at their own depth."""
    with open_image(path) as image:
        return pixels_of(image, number)


def read_image(path: str | Path, white_level: float | None = None) -> np.ndarray:
    """Float32 H x W x 3 RGB in [0, 1]. Whether data is too dark is a question for its set: see `check_spans`."""
    pixels = read_pixels(path)
    if pixels.itemsize > 1:
        check_range(Span.of(str(path), pixels), white_level)
    return to_unit(pixels, white_level)


def is_gray(pixels: np.ndarray) -> bool:
    """Also for gray that was saved as RGB."""
    return bool((pixels[..., 1:] == pixels[..., :1]).all())


def central_crop(picture: np.ndarray, size: int) -> np.ndarray:
    top, left = (max(side - size, 0) // 2 for side in picture.shape[:2])
    return picture[top : top + size, left : left + size].copy()


def encode_png(array: np.ndarray) -> bytes:
    """An 8-bit PNG of float H x W x C pixels in [0, 1]."""
    return encode_photo(_quantised(array, 8), ".png", {})


def write_image(path: str | Path, array: np.ndarray, bits: int = 8, white_level: float | None = None) -> None:
    """Save float H x W x C pixels in [0, 1], in the format of the suffix, at 8, 16 or 32 (float) bits."""
    check_writable(path := Path(path), bits)
    with replacing(path) as draft:
        draft.write_bytes(encode_photo(_quantised(array, bits, white_level), path.suffix.lower(), {}))


def write_like(source: ImageFile, path: Path, planes: Iterable[Plane], factor: int = 1) -> None:
    """Save new planes, `factor` times as wide as those of `source`, with all that it holds beside its pixels."""
    with replacing(path) as draft:
        if isinstance(source, Tiff) and path.suffix.lower() in TIFF:
            source.write(draft, planes, factor)
            return
        with _parsing():
            metadata = source.metadata()
        if "dpi" in metadata:
            metadata["dpi"] = tuple(factor * float(dots) for dots in metadata["dpi"])
        (plane,) = planes
        try:
            draft.write_bytes(encode_photo(plane, path.suffix.lower(), metadata))
        except ValueError as error:  # such as more EXIF than a JPEG can hold
            raise FireTrainError(f"Cannot write {path}: {error}. End its name with .png.") from error


def check_writable(path: Path, bits: int, alpha: bool = False, planes: int = 1) -> None:
    eight = (".png", *TIFF, ".webp", *(() if alpha else (".jpg", ".jpeg", ".bmp")))
    allowed = TIFF if planes > 1 or bits > 16 else (".png", *TIFF) if bits > 8 else eight
    if path.suffix.lower() not in allowed:
        what = f"with {planes} planes" if planes > 1 else f"at {bits} bits{' with alpha' * alpha}"
        raise FireTrainError(f"Cannot write {path} {what}. End its name with one of {' '.join(allowed)}.")


def _quantised(array: np.ndarray, bits: int, white_level: float | None = None) -> Plane:
    pixels = np.nan_to_num(np.atleast_3d(array).astype(np.float32)).clip(0, 1)
    pixels *= white_of(bits // 8, white_level)
    return Plane(as_type(pixels, np.dtype(f"uint{bits}" if bits <= 16 else "float32")))
