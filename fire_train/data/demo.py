"""The demo set: the shipped photos, and dead-leaves images in their colours.

Overlapping shapes whose radii follow r^-3 have edges at every scale, as photographs do (Lee, Mumford and Huang 2001).
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from fire_train.data.generated import generate
from fire_train.errors import FireTrainError
from fire_train.images.files import read_pixels, write_image
from fire_train.images.finding import walk
from fire_train.runtime.files import cache_folder, shipped

PHOTOS = shipped("data") / "photos"
HELD_OUT = ("cat.png", "dogs.png", "fig.png", "peaks.png")
LEAVES, GENERATED = 32, 40
SIDE, OVERSAMPLING = 320, 2
RADII = (3.0, 300.0)  # on the oversampled canvas
SHAPES = 12_000


def dead_leaves() -> Path:
    """The folder of the demo's generated images."""
    return _filled("leaves", 1, lambda photos, number: _paint(photos[number % len(photos)], number) / 255, LEAVES)


def generated() -> Path:
    """The folder of the named set `generated`."""
    return _filled("generated", 1, generate, GENERATED)


def _filled(name: str, version: int, paint: Callable[[list[np.ndarray], int], np.ndarray], count: int) -> Path:
    """It is filled on first use. The held-out photos lend no colours."""
    paths = [PHOTOS / name for name in walk(PHOTOS) if name not in HELD_OUT]
    inputs = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
    folder = cache_folder() / f"{name}-v{version}-{inputs}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            missing = {n: path for n in range(count) if not (path := folder / f"{name}-{n:02}.png").is_file()}
            photos = [np.broadcast_to(p, (*p.shape[:2], 3)) for p in map(read_pixels, paths if missing else ())]
            for number, path in missing.items():
                write_image(path, paint(photos, number))
    except OSError as error:
        raise FireTrainError(f"Cannot write in {folder}: {error.strerror}. Set FIRE_TRAIN_CACHE elsewhere.") from error
    return folder


def _paint(photo: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.RandomState(seed)  # its sequence is frozen across NumPy versions, and so is the fingerprint
    side = SIDE * OVERSAMPLING
    smallest, largest = RADII[0] * (1 + seed % 3), RADII[1]
    radii = rng.uniform(largest**-2, smallest**-2, SHAPES) ** -0.5
    centres = rng.randint(-side // 8, side + side // 8, (SHAPES, 2))
    palette = photo.reshape(-1, 3)
    colours = palette[rng.randint(len(palette), size=SHAPES)]
    corners = (centres[:, None] + 2 * radii[:, None, None] * rng.uniform(-1, 1, (SHAPES, 3, 2))).astype(np.int32)

    canvas = np.full((side, side, 3), colours[0], np.uint8)
    for number, (centre, radius, colour) in enumerate(zip(centres.tolist(), radii, colours.tolist(), strict=True)):
        if number % 3:
            cv2.circle(canvas, centre, round(radius), colour, cv2.FILLED)
        else:  # discs alone have no corners or straight edges
            cv2.fillConvexPoly(canvas, corners[number], colour)
    return cv2.resize(cv2.GaussianBlur(canvas, (3, 3), 0), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
