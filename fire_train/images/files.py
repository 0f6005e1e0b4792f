"""Image files to pixels and back: the one reader that every command uses."""

import io
import os
import warnings
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from fire_train.errors import FireTrainError
from fire_train.images.levels import Span, check_range, to_unit, white_of
from fire_train.runtime.files import replacing

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2_000_000_000

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


class NamedImage(NamedTuple):
    name: str
    pixels: np.ndarray  # float32, H x W x 3, RGB in [0, 1]


class BadImage(Exception):
    """Why some bytes give no pixels, as a clause."""


def measure(file: IO[bytes]) -> tuple[int, int, int]:
    """From the header alone: the pixels, the channels and the bytes per value that `decode` will give."""
    start = file.read(16)
    try:
        if start[:2] in (b"II", b"MM"):  # Pillow opens no float colour TIFF, but reads the tags of any
            tags = TiffImagePlugin.ImageFileDirectory_v2(start if start[2] == 43 else start[:8])
            file.seek(tags.next)
            tags.load(file)
            area, bits = tags[256] * tags[257], tags.get(258, (1,))[0]
            channels = 1 if tags.get(262, 1) <= 1 else 3
            if bits > 8 and tags.get(277, 1) > 1 and tags.get(284) == 2:  # OpenCV would scramble it
                raise BadImage("it is a TIFF of over 8 bits with separate colour planes; save it interleaved")
        else:
            image = Image.open(file)
            area, channels = image.width * image.height, 1 if image.mode[0] in "1LIF" else 3
            bits = 16 if (image.format == "PNG" and ";16" in str(image.tile)) or image.mode[0] == "I" else 8
    except Image.DecompressionBombError:
        area = MAX_PIXELS + 1
    except BadImage:
        raise
    except Exception as error:  # a broken header can raise nearly anything
        raise BadImage("it is damaged or not an image") from error
    if area > MAX_PIXELS:
        raise BadImage(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; cut it into tiles")
    return area, channels, 1 if bits <= 8 else 2 if bits <= 16 else 4


def decode(data: bytes) -> np.ndarray:
    """Upright pixels as stored: uint8, uint16 or float32, H x W x 1 or RGB, without alpha."""
    _, channels, depth = measure(io.BytesIO(data))
    # OpenCV needs ANYCOLOR to keep gray as it is and to read every float TIFF, but it turns some palettes gray.
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_ANYCOLOR if channels == 1 or depth == 4 else 0)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise BadImage("it is cut short, damaged or in an unsupported encoding")
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = pixels.astype(np.float32)
        if not np.isfinite(pixels).all():
            raise BadImage("it holds NaN or infinite values")
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return np.ascontiguousarray(np.atleast_3d(pixels)[..., :1])
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGB)


def read_bytes(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise FireTrainError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**9} GB for an image file.")
            return file.read()
    except OSError as error:
        raise FireTrainError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_pixels(path: str | Path) -> np.ndarray:
    """The file's pixels at their own depth, as `decode` gives them."""
    try:
        return decode(read_bytes(path))
    except BadImage as error:
        raise FireTrainError(f"Cannot read the image {path}: {error}.") from error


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
    return _encode(array, ".png", 8)


def write_image(path: str | Path, array: np.ndarray, bits: int = 8, white_level: float | None = None) -> None:
    """Save float H x W x C pixels in [0, 1], in the format of the suffix, at 8, 16 or 32 (float) bits."""
    check_writable(path := Path(path), bits)
    with replacing(path) as draft:
        draft.write_bytes(_encode(array, path.suffix.lower(), bits, white_level))


def check_writable(path: Path, bits: int) -> None:
    suffixes = {8: (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".webp", ".bmp"), 16: (".png", ".tif", ".tiff")}
    allowed = suffixes.get(bits, (".tif", ".tiff"))
    if path.suffix.lower() not in allowed:
        raise FireTrainError(f"Cannot write {path} at {bits} bits. End its name with one of {' '.join(allowed)}.")


def _encode(array: np.ndarray, suffix: str, bits: int, white_level: float | None = None) -> bytes:
    pixels = np.nan_to_num(np.atleast_3d(array).astype(np.float32)).clip(0, 1)[..., ::-1]
    pixels *= white_of(bits // 8, white_level)
    if bits <= 16:
        pixels = np.rint(pixels).clip(0, 2**bits - 1).astype(f"uint{bits}")
    # OpenCV's own choices would lose bits of floats, and need a codec that tifffile lacks for the rest.
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE] if suffix.startswith(".tif") else []
    return cv2.imencode(suffix, np.ascontiguousarray(pixels), plain)[1].tobytes()
