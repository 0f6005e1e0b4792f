"""Which part of some pictures a report shows, and how bright."""

from collections.abc import Sequence

import cv2
import numpy as np

from fire_train.reports.page import Gallery, Picture

SIDE = 128
DARK = 0.5  # a truth whose brightest pixels stay below this is stretched


def where_they_differ(pictures: Sequence[np.ndarray]) -> tuple[int, int, int]:
    """The left, top and side of the square in which the pictures differ most."""
    spread = np.var(np.stack(pictures), axis=0).mean(2)
    rows, columns = (min(SIDE, length) for length in spread.shape)
    sums = cv2.integral(spread)
    windows = sums[rows:, columns:] - sums[:-rows, columns:] - sums[rows:, :-columns] + sums[:-rows, :-columns]
    top, left = np.unravel_index(windows.argmax(), windows.shape)
    return int(left), int(top), SIDE


def side_by_side(title: str, pictures: Sequence[Picture], crop: Sequence[int] | None = None) -> Gallery:
    """The first picture is the truth. `crop` is a square's left, top and side, and is moved inside a small image."""
    if crop:
        (height, width), side = pictures[0].pixels.shape[:2], crop[2]
        left, top = (max(min(start, length - side), 0) for start, length in zip(crop, (width, height), strict=False))
        pictures = [each._replace(pixels=each.pixels[top : top + side, left : left + side]) for each in pictures]
        title += f", from column {left} and row {top}" * (side < max(height, width))
    if 0 < (white := float(np.quantile(pictures[0].pixels, 0.999))) < DARK:
        pictures = [each._replace(pixels=each.pixels / white) for each in pictures]
        title += f", {1 / white:.3g} times as bright"
    return Gallery(title, pictures)
