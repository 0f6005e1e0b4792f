"""The demo set: the shipped photos, and dead-leaves images in their colours.

Overlapping shapes whose radii follow r^-3 have edges at every scale, as photographs do (Lee, Mumford and Huang 2001).
"""

import hashlib
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from fire_train.errors import FireTrainError
from fire_train.images.files import read_pixels, write_image
from fire_train.images.finding import walk
from fire_train.runtime.files import cache_folder, shipped

PHOTOS = shipped("data") / "photos"
HELD_OUT = ("cat.png", "dogs.png", "fig.png", "peaks.png")
LEAVES_PER_PHOTO = 2
SIDE, OVERSAMPLING = 320, 2
RADII = (3.0, 300.0)  # on the oversampled canvas
SHAPES = 12_000


def dead_leaves() -> Path:
    """The folder of generated images, filled on first use. The held-out photos lend no colours."""
    photos = [PHOTOS / name for name in walk(PHOTOS) if name not in HELD_OUT]
    inputs = hashlib.sha256(b"".join(path.read_bytes() for path in photos)).hexdigest()[:12]
    folder = cache_folder() / f"leaves-v1-{inputs}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for number, photo in enumerate(photos * LEAVES_PER_PHOTO):
                if not (target := folder / f"leaves-{number:02}.png").is_file():
                    write_image(target, _paint(read_pixels(photo), number) / 255)
    except OSError as error:
        raise FireTrainError(f"Cannot write in {folder}: {error.strerror}. Set FIRE_TRAIN_CACHE elsewhere.") from error
    return folder


def _paint(photo: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.RandomState(seed)  # its sequence is frozen across NumPy versions, and so is the fingerprint
    side = SIDE * OVERSAMPLING
    smallest, largest = RADII[0] * (1 + seed % 3), RADII[1]
    radii = rng.uniform(largest**-2, smallest**-2, SHAPES) ** -0.5
    centres = rng.randint(-side // 8, side + side // 8, (SHAPES, 2))
    palette = np.broadcast_to(photo, (*photo.shape[:2], 3)).reshape(-1, 3)
    colours = palette[rng.randint(len(palette), size=SHAPES)]
    corners = (centres[:, None] + 2 * radii[:, None, None] * rng.uniform(-1, 1, (SHAPES, 3, 2))).astype(np.int32)

    canvas = np.full((side, side, 3), colours[0], np.uint8)
    for number, (centre, radius, colour) in enumerate(zip(centres.tolist(), radii, colours.tolist(), strict=True)):
        if number % 3:
            cv2.circle(canvas, centre, round(radius), colour, cv2.FILLED)
        else:  # discs alone have no corners or straight edges
            cv2.fillConvexPoly(canvas, corners[number], colour)
    return cv2.resize(cv2.GaussianBlur(canvas, (3, 3), 0), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
