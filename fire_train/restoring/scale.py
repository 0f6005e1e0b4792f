"""A prior knows photographs that run from 0 to 1. Other data are brought there, and taken back afterwards."""

from typing import NamedTuple

import numpy as np

USUAL = (0.5, 1.1)  # of white: a picture whose highlights lie here is left as it is
HIGHLIGHTS = 0.9  # where those of any other picture are put
STRAY = 0.001  # the share of pixels that may be hot or dead
SPARSE = 0.15  # of the range: a median below this shows a dark ground
MOST_HEADROOM = 5
SAMPLED = 1_000_000


class Scale(NamedTuple):
    """The stored values that the prior sees as 0, and as a difference of 1."""

    black: float
    span: float

    @classmethod
    def of(cls, pixels: np.ndarray, white: float, black: float | None = None) -> "Scale":
        """`pixels` may be NaN where unseen. Unless `black` is given, a large offset is taken off."""
        low, _, high = _levels(pixels)
        if not black and low >= -0.1 * white and USUAL[0] <= high / white <= USUAL[1] and high - low > 0.2 * white:
            return cls(0, white)
        if black is None:
            black = 0 if -0.1 * high <= low <= 0.4 * high else low - 0.05 * (high - low)
        return cls(black, max(high - black, black - low) / HIGHLIGHTS or white)

    def with_headroom(self, pixels: np.ndarray, kernel: np.ndarray) -> "Scale":
        """Lines and points on a dark ground come out several times as bright as the blur left them."""
        low, usual, high = _levels(pixels)
        sparseness = SPARSE * (high - low) / max(usual - low, 1e-30)
        return self._replace(span=self.span * float(np.clip(min(sparseness, kernel.max() ** -0.5), 1, MOST_HEADROOM)))

    def to_prior(self, pixels: np.ndarray) -> np.ndarray:
        unit = np.subtract(pixels, self.black, dtype=np.float32)
        unit /= self.span
        return unit

    def to_stored(self, unit: np.ndarray) -> np.ndarray:
        """In place."""
        unit *= self.span
        unit += self.black
        return unit


def _levels(pixels: np.ndarray) -> tuple[float, float, float]:
    """The shadows, the median and the highlights. A few stars on black are no stray pixels."""
    step = max(1, int(np.sqrt(pixels.size / SAMPLED))) | 1
    sample = pixels[::step, ::step] if np.isfinite(pixels[::step, ::step]).any() else pixels
    low, usual, high = map(float, np.nanquantile(sample, (STRAY, 0.5, 1 - STRAY)))
    return low, usual, max(high, low + (float(np.nanmax(sample)) - low) / 8)
