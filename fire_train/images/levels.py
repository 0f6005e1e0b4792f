"""Which stored value means white, and whether a set of images agrees with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fire_train.errors import FireTrainError, some

OVERSHOOT = 0.1  # of white: what resampling or noise leaves outside the range, and is clipped
DARK = 0.25  # of white: 14-bit data in a 16-bit file stays just below

_WHITE = {1: 255.0, 2: 65535.0, 4: 1.0}  # by bytes per value


def to_unit(pixels: np.ndarray, white_level: float | None) -> np.ndarray:
    """Stored pixels as float32 RGB in [0, 1]. White in an 8-bit image is 255 whatever the level."""
    unit = np.divide(pixels, white_of(pixels.itemsize, white_level), dtype=np.float32).clip(0, 1)
    return unit.repeat(3, axis=2) if unit.shape[2] == 1 else unit


def white_of(depth: int, white_level: float | None) -> float:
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
    white = white_of(span.depth, white_level)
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
            which = f"{len(dark):,} of {len(group):,} {kind} images reach" if group[1:] else f"A {kind} image reaches"
            raise FireTrainError(
                f"{which} only {max(span.high for span in dark):g} of {white_of(depth, white_level):g}, "
                f"which is near-black: {some(span.name for span in dark)}.\n{advice}"
            )
