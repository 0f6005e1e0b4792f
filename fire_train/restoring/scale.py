"""A prior knows photographs that run from 0 to 1. Other data are brought there, and taken back afterwards."""

from typing import NamedTuple

import numpy as np

USUAL = (0.5, 1.1)  # of white: a picture whose highlights lie here is left as it is
HIGHLIGHTS = 0.9  # where those of any other picture are put
STRAY = 0.001  # the share of pixels that may be hot or dead
SAMPLED = 1_000_000


class Scale(NamedTuple):
    """The stored values that the prior sees as 0, and as a difference of 1."""

    black: float
    span: float

    @classmethod
    def of(cls, pixels: np.ndarray, white: float, keep_black: bool = False) -> "Scale":
        """`pixels` may be NaN where unseen. With `keep_black`, no offset is taken off."""
        step = max(1, int(np.sqrt(pixels.size / SAMPLED))) | 1
        sample = pixels[::step, ::step]
        low, high = map(float, np.nanquantile(sample, (STRAY, 1 - STRAY)))
        high = max(high, low + (float(np.nanmax(sample)) - low) / 8)  # a few stars are no stray pixels
        if low >= -0.1 * white and USUAL[0] <= high / white <= USUAL[1] and high - low > 0.2 * white:
            return cls(0, white)
        black = 0 if keep_black or -0.1 * high <= low <= 0.4 * high else low - 0.05 * (high - low)
        return cls(black, max(high - black, black - low) / HIGHLIGHTS or white)

    def to_prior(self, pixels: np.ndarray) -> np.ndarray:
        unit = np.subtract(pixels, self.black, dtype=np.float32)
        unit /= self.span
        return unit

    def to_stored(self, unit: np.ndarray) -> np.ndarray:
        """In place."""
        unit *= self.span
        unit += self.black
        return unit
