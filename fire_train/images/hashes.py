"""128 bits that say which picture an image is, whatever its depth, size or compression.

They are the signs of the picture's coarsest cosines. A bundle keeps those of the images that it was trained and tuned
on, so their definition is part of the bundle format.
"""

import base64
from collections.abc import Iterable

import cv2
import numpy as np

from fire_train.config.manifest import MOST_SKETCHES, SKETCH_BYTES

THUMBNAIL = 64
MOST_DIFFERENT_BITS = 10
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_COARSEST = np.argsort(np.hypot(*np.indices((THUMBNAIL, THUMBNAIL))), axis=None, kind="stable")[
    1 : 8 * SKETCH_BYTES + 1
]


def sketch(pixels: np.ndarray) -> bytes:
    """Of H x W x 1 or RGB pixels, in any scale."""
    small = cv2.resize(pixels, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA).astype(np.float32)
    cosines = cv2.dct(small @ _LUMA if small.ndim == 3 else small)
    return np.packbits(cosines.ravel()[_COARSEST] > 0).tobytes()


def listed(known: str) -> list[bytes]:
    return np.frombuffer(base64.b64decode(known), f"V{SKETCH_BYTES}").tolist()


def added(known: str, sketches: Iterable[bytes]) -> str:
    """A manifest's list of sketches, with more."""
    every = list(dict.fromkeys([*listed(known), *sketches]))[:MOST_SKETCHES]
    return base64.b64encode(b"".join(sorted(every))).decode()


def among(known: str, sketches: Iterable[bytes]) -> list[bool]:
    """For each sketch, whether a manifest's list has that picture."""
    packed = base64.b64decode(known)
    return [bool(resembling(packed, each).any()) for each in sketches]


def resembling(sketches: bytes, others: bytes) -> np.ndarray:
    """For each of many sketches, laid end to end, whether one of a few `others` is the same picture."""
    many, few = (np.frombuffer(part, np.uint64).reshape(-1, SKETCH_BYTES // 8) for part in (sketches, others))
    found = np.zeros(len(many), bool)
    for each in few:
        found |= np.bitwise_count(many ^ each).sum(1) <= MOST_DIFFERENT_BITS
    return found
