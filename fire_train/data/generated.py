"""Generated training images: overlapping shapes, and sparse scenes like those of a fluorescence microscope.

Shapes whose radii follow r^-3 have edges at every scale, as photographs do (Lee, Mumford and Huang 2001). Here they
are also shaded, textured and outlined, which plain dead leaves are not.
"""

import string
from collections.abc import Sequence

import cv2
import numpy as np

SIDE, OVERSAMPLING = 256, 3
CANVAS = SIDE * OVERSAMPLING
LAYERS = 12  # each has its own shading and texture

Random = np.random.RandomState  # its sequence is frozen across NumPy versions


def generate(photos: Sequence[np.ndarray], seed: int) -> np.ndarray:
    """An H x W x 3 image in [0, 1]. `photos` are 8-bit RGB, and lend their colours and textures."""
    rng = Random(seed)
    canvas = _sparse_scene(rng) if seed % 8 == 7 else _shapes(photos, rng)
    canvas = cv2.GaussianBlur(canvas, (0, 0), rng.uniform(0.3, 1.8))
    return cv2.resize(canvas, (SIDE, SIDE), interpolation=cv2.INTER_AREA).clip(0, 1)


def _shapes(photos: Sequence[np.ndarray], rng: Random) -> np.ndarray:
    palette = _palette(photos[rng.randint(len(photos))], rng)
    smallest, largest = np.exp(rng.uniform(np.log(9), np.log(54))), 250.0
    count = int(0.25 * CANVAS**2 / smallest**2 / np.log(largest / smallest))
    kinds, outlined = rng.dirichlet([1, 1, 1, 0.6, 0.15]), rng.rand() < 0.3
    canvas = palette[0] * _surface(photos, rng)
    for _ in range(LAYERS):
        layer = np.zeros((CANVAS, CANVAS, 4), np.uint8)
        for radius in rng.uniform(largest**-2, smallest**-2, count // LAYERS + 1) ** -0.5:
            colour, edge = ([*(255 * palette[rng.randint(len(palette))] * dim).tolist(), 255] for dim in (1, 0.25))
            _draw(layer, rng.choice(5, p=kinds), radius, colour, edge if outlined else None, rng)
        covered = layer[..., 3] > 0
        if rng.rand() < 0.5:  # a shadow on what lies below
            canvas *= 1 - 0.5 * cv2.blur(covered.astype(np.float32), (15, 15))[..., None]
        np.copyto(canvas, layer[..., :3] * _surface(photos, rng) / 255, where=covered[..., None])
    return canvas


def _palette(photo: np.ndarray, rng: Random) -> np.ndarray:
    """A few colours or many, with more contrast than the photo has."""
    colours = photo.reshape(-1, 3)[rng.randint(photo.size // 3, size=rng.choice([4, 8, 64]))].astype(np.float32) / 255
    gray = colours.mean(1, keepdims=True)
    colours = (gray - gray.mean()) * rng.uniform(1, 2) + rng.uniform(0.35, 0.6) + (colours - gray) * rng.uniform(1, 2.5)
    return colours.clip(0.02, 1).astype(np.float32)


def _surface(photos: Sequence[np.ndarray], rng: Random) -> np.ndarray:
    """A factor near 1: smooth shading, and a photo's fine detail as texture."""
    cells, whole = rng.randint(4, 24), photos[rng.randint(len(photos))].astype(np.float32) / 255
    photo = cv2.resize(whole, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    shading = cv2.resize(rng.normal(1, 0.12, (cells, cells)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    texture = (photo - cv2.GaussianBlur(photo, (0, 0), 4)) * rng.uniform(0, 1.2)
    return cv2.resize((shading[..., None] + texture).astype(np.float32), (CANVAS, CANVAS))


def _draw(layer: np.ndarray, kind: int, radius: float, colour: list, edge: list | None, rng: Random) -> None:
    """An ellipse, a polygon, a rounded blob, a curved stroke or a word."""
    centre = rng.uniform(0, CANVAS, 2)
    if kind == 4:
        word = "".join(rng.choice(list(string.ascii_letters + string.digits), 4))
        cv2.putText(layer, word, centre.astype(int).tolist(), rng.randint(5), radius / 12, colour, int(radius / 7) + 1)
        return
    if kind == 3:
        cv2.polylines(layer, [_curve(centre, 6 * radius, rng)], False, colour, int(rng.uniform(2, 3 + radius / 2)))
        return
    angles = np.sort(rng.uniform(0, 2 * np.pi, rng.randint(3, 7))) if kind == 1 else np.linspace(0, 2 * np.pi, 48)
    bumps = sum(rng.normal(0, 0.3 / n) * np.cos(n * angles + rng.uniform(0, 7)) for n in range(2, 6)) * (kind == 2)
    stretch, turn = np.exp(rng.uniform(0, 0.9)), np.exp(1j * rng.uniform(0, 7))
    points = (
        radius * (1.4 if kind == 1 else 1 + bumps) * (stretch * np.cos(angles) + 1j * np.sin(angles) / stretch) * turn
    )
    outline = (centre + np.column_stack([points.real, points.imag])).astype(np.int32)
    cv2.fillPoly(layer, [outline], colour)
    if edge:
        cv2.polylines(layer, [outline], True, edge, int(2 + radius / 8))


def _curve(start: np.ndarray, length: float, rng: Random) -> np.ndarray:
    heading = rng.uniform(0, 7) + np.cumsum(rng.normal(rng.normal(0, 0.04), 0.04, 32))
    return (start + np.cumsum(np.column_stack([np.cos(heading), np.sin(heading)]), 0) * length / 32).astype(np.int32)


def _sparse_scene(rng: Random) -> np.ndarray:
    """Filaments and beads on a dark ground, in gray or in three unrelated channels."""
    planes = []
    for _ in range(rng.choice([1, 1, 3])):
        plane = np.zeros((CANVAS, CANVAS), np.float32)
        for _ in range(rng.randint(5, 50)):
            curve = _curve(rng.uniform(0, CANVAS, 2), rng.uniform(100, 700), rng)
            cv2.polylines(plane, [curve], False, rng.uniform(0.1, 0.9), rng.randint(2, 6))
        for _ in range(rng.randint(20, 300)):
            cv2.circle(
                plane, rng.randint(CANVAS, size=2).tolist(), rng.randint(1, 7), rng.uniform(0.3, 1.5), cv2.FILLED
            )
        planes.append(cv2.GaussianBlur(plane, (0, 0), rng.uniform(0.5, 2.5)) + rng.uniform(0, 0.05))
    return np.dstack(planes * (3 // len(planes))).astype(np.float32)
