"""What every kind of image file is to the rest of the package: planes, and what is noted beside them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

MAX_PIXELS = 150_000_000
ORIENTATION = 274  # the tag, in TIFF and EXIF


class BadImage(Exception):
    """Why some bytes give no pixels, as a clause."""


class Plane(NamedTuple):
    """One picture: a photo, or one channel of one page of a stack. It is upright, and black is its lowest value."""

    pixels: np.ndarray  # uint8, uint16 or float32, H x W x 1 or RGB
    alpha: np.ndarray | None = None  # H x W, of the same type


class ImageFile(ABC):
    """An open file of which only the headers have been read."""

    count: int  # of planes
    nbytes: int  # of all planes, decoded
    axes: str = ""  # tifffile's letters for what the planes run through, such as Z for depth
    animated: bool = False  # the only plane is then the first frame

    @abstractmethod
    def pixels(self, number: int) -> np.ndarray: ...

    @abstractmethod
    def alpha(self, number: int) -> np.ndarray | None: ...

    @abstractmethod
    def metadata(self) -> dict[str, Any]:
        """What any kind of file can hold, such as the colour profile, as Pillow's options for saving."""


def check_area(area: int) -> None:
    if area > MAX_PIXELS:
        raise BadImage(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; cut it into tiles")


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Rows and columns as they are displayed."""
    array = array.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else array
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounded and clipped where the type needs it."""
    if values.dtype.kind == "f" and dtype.kind in "iu":
        values = np.rint(values, dtype=float if dtype.itemsize > 2 else None)
        np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max, out=values)
    return values.astype(dtype, copy=False)


def plane_name(name: str, number: int, count: int) -> str:
    """Planes are counted from 1, with the zeros that keep them in order."""
    return f"{name} plane {number + 1:0{len(str(count))}}" if count > 1 else name
