"""Image files to pixels and back: the one reader that every command uses."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from fire_train.errors import FireTrainError, some
from fire_train.files import replacing

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".jp2", ".ppm", ".pgm", ".pnm")
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2_000_000_000
OVERSHOOT = 0.1  # of white: what resampling or noise leaves outside the range, and is clipped
DARK = 0.25  # of white: 14-bit data in a 16-bit file stays just below

_WHITE = {1: 255.0, 2: 65535.0, 4: 1.0}  # by bytes per value
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")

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


def to_unit(pixels: np.ndarray, white_level: float | None) -> np.ndarray:
    """Stored pixels as float32 RGB in [0, 1]. White in an 8-bit image is 255 whatever the level."""
    unit = np.divide(pixels, _white(pixels.itemsize, white_level), dtype=np.float32).clip(0, 1)
    return unit.repeat(3, axis=2) if unit.shape[2] == 1 else unit


def is_gray(pixels: np.ndarray) -> bool:
    """Also for gray that was saved as RGB."""
    return bool((pixels[..., 1:] == pixels[..., :1]).all())


def central_crop(picture: np.ndarray, size: int) -> np.ndarray:
    top, left = (max(side - size, 0) // 2 for side in picture.shape[:2])
    return picture[top : top + size, left : left + size].copy()


def _white(depth: int, white_level: float | None) -> float:
    return white_level if white_level and depth > 1 else _WHITE[depth]


class Span(NamedTuple):
    """The range of values in a 16-bit or float image, stray pixels aside."""

    name: str
    depth: int  # bytes per value
    low: float
    high: float

    @classmethod
    def of(cls, name: str, pixels: np.ndarray) -> "Span":
        step = max(1, min(pixels.shape[:2]) // 256)
        low, high = np.quantile(pixels[::step, ::step], (0.001, 0.999), method="nearest")
        return cls(name, pixels.itemsize, float(low), float(high))


def check_range(span: Span, white_level: float | None) -> None:
    """Refuse an image that would be clipped by much."""
    white = _white(span.depth, white_level)
    if span.low < -OVERSHOOT * white:
        raise FireTrainError(f"{span.name} has values down to {span.low:g}, but black must be 0. Rescale the images.")
    if span.high > (1 + OVERSHOOT) * white:
        raise FireTrainError(
            f"{span.name} has values up to {span.high:g}, but white is {white:g}, so it would saturate.\n"
            "Give the value that means white, such as white_level=255, white_level=4095 or white_level=65535."
        )


def check_spans(spans: Sequence[Span], white_level: float | None) -> None:
    """Refuse a set of 16-bit and float images that would come out saturated, or mostly near-black."""
    for span in spans:
        check_range(span, white_level)
    for depth, kind in ((2, "16-bit"), (4, "float")):
        group, usual = [span for span in spans if span.depth == depth], _WHITE[depth]
        if white_level is None:
            ceiling = DARK * usual
            advice = (
                f"Give the value that means white: white_level={4095 / 65535 * usual:.4g} for 12-bit data, "
                f"{16383 / 65535 * usual:.5g} for 14-bit, or white_level={usual:g} if they really are that dark."
            )
        else:  # the user's word stands, unless it was meant for the other kind of file
            ceiling = 1 + OVERSHOOT if depth == 4 and white_level * DARK > 1 + OVERSHOOT else -np.inf
            advice = f"white_level={white_level:g} applies to 16-bit and float files alike: bring them to one scale."
        dark = [span for span in group if span.high < ceiling]
        if len(dark) > len(group) / 2:
            raise FireTrainError(
                f"{len(dark):,} of {len(group):,} {kind} images reach only {max(span.high for span in dark):g} of "
                f"{_white(depth, white_level):g}, so they would be near-black: {some(span.name for span in dark)}.\n"
                + advice
            )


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
    pixels *= _white(bits // 8, white_level)
    if bits <= 16:
        pixels = np.rint(pixels).clip(0, 2**bits - 1).astype(f"uint{bits}")
    # OpenCV's own choices would lose bits of floats, and need a codec that tifffile lacks for the rest.
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE] if suffix.startswith(".tif") else []
    return cv2.imencode(suffix, np.ascontiguousarray(pixels), plain)[1].tobytes()


def is_clutter(name: str) -> bool:
    """Whether a relative path is hidden, or something that an operating system leaves in folders."""
    return any(part.startswith(_CLUTTER) and part not in (".", "..") for part in name.split("/"))


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def walk(folder: Path) -> Iterator[str]:
    """The relative names of the files below `folder`, in a fixed order. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise FireTrainError(f"Cannot read {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(files) if not is_clutter(name))


def find_images(sources: Sequence[str]) -> list[tuple[str, Path]]:
    """The images among files and nested folders, sorted by a name that is unique among them.

    A name is relative to its folder. Those that clash take as many parent folders as tell them apart.
    """
    names: dict[Path, str] = {}
    for source in sources:
        root = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100 - a link keeps its own name
        if not root.exists():
            raise FireTrainError(f"There is no file or folder {source}.")
        found = {root / name: name for name in walk(root) if is_image(name)} if root.is_dir() else {root: root.name}
        if not found:
            raise FireTrainError(
                f"No images in {source}: it holds {some(walk(root)) or 'nothing'}.\nImages end in {' '.join(SUFFIXES)}."
            )
        names = found | names
    if not names:
        raise FireTrainError("No images were given. Name a folder or an image file.")
    while True:
        owners: dict[str, list[Path]] = {}
        for path, name in names.items():
            owners.setdefault(name, []).append(path)
        if len(owners) == len(names):
            return sorted((name, path) for path, name in names.items())
        for name, paths in owners.items():
            if len(paths) > 1:
                names.update({path: "/".join(path.parts[-name.count("/") - 2 :]) for path in paths})


def survey(sources: Sequence[Path], white_level: float | None) -> Iterator[tuple[str, Path, np.ndarray]]:
    """Each image's name, path and stored pixels. After the last, a set that is saturated or near-black is refused."""
    spans = []
    for name, path in find_images([str(source) for source in sources]):
        if (pixels := read_pixels(path)).itemsize > 1:
            spans.append(Span.of(name, pixels))
        yield name, path, pixels
    check_spans(spans, white_level)
