"""Bars and frames were drawn on a picture after it was blurred, so they are not part of the scene."""

import numpy as np

MOST_UNEVEN = 0.03  # of white: the noise of a scanned frame, or JPEG's ringing in a drawn one
LEAST_STEP = 0.002
LEAST_SCENE = 8  # pixels
SAMPLED = 256  # pixels along a line


def scene_of(pixels: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns inside all bars of H x W x C pixels, which run from about 0 to 1."""
    bounds = np.array([[0, pixels.shape[0]], [0, pixels.shape[1]]])
    while True:
        before = bounds.copy()
        for axis, end in np.ndindex(2, 2):
            inside = pixels[slice(*bounds[0]), slice(*bounds[1])].swapaxes(0, axis)
            bounds[axis, end] += -_bar(inside[::-1]) if end else _bar(inside)
        if np.array_equal(bounds, before):
            return slice(*bounds[0].tolist()), slice(*bounds[1].tolist())


def _bar(pixels: np.ndarray) -> int:
    """How many of the first rows have one colour, if a step follows along most of their length.

    A flat part of a blurred scene ends gradually, or only here and there.
    """
    rows = pixels[: max(len(pixels) - LEAST_SCENE, 0), :: -(-pixels.shape[1] // SAMPLED)]
    if len(rows) < 3 or np.abs(rows[0] - (colour := np.median(rows[0], axis=0))).mean() > MOST_UNEVEN:
        return 0
    distance = np.abs(rows - colour).mean(2)
    uneven, usual = np.maximum.accumulate(distance.mean(1))[:-2], np.median(distance, axis=1)
    first, second = usual[1:-1], usual[2:]
    steps = np.where((uneven < MOST_UNEVEN) & (first > 3 * uneven + LEAST_STEP), first - uneven, 0)
    row = int(steps.argmax())
    if not steps[row]:
        return 0
    if first[row] > 0.8 * second[row]:
        return row + 1
    # Resizing leaves one row that is part bar and part scene, where a blur leaves several.
    return row + 2 if second[row] > 0.85 * usual[row + 2 : row + 5].max() else 0
