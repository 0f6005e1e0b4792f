"""The noise that a picture shows by itself, in the cosines of small blocks (Ponomarenko et al. 2007).

Some cosines choose the flattest blocks, and others measure the noise there. For noise the two are independent, so the
choice does not bias the measure.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import dctn, idctn

SIDES = (8, 4, 2)
LEAST_BLOCKS, MOST_BLOCKS = 64, 50_000
FLATTEST_SHARE = 0.15
MEDIAN_OF_NORMAL = 0.6745  # of its absolute value
EVEN = 0.85  # noise is as strong in the flattest blocks as in the next, and texture is not
ROUNDING = 0.002  # what 8 bits leave is no evidence of noise in the colour
MOST_CORRELATED = 0.05  # more than this, with no fine noise beside it, is texture
LEAST_RISE = 2.5  # of the variance from dark to bright, for photon noise
BRIGHTER = (0.85, 0.7, 0.55, 0.4, 0.28, 0.18, 0.1, 0.05, 0.025, 0.012)  # shares of the blocks: the bright may be few


class Noise(NamedTuple):
    white: float
    """The standard deviation in the finest detail."""
    correlated: float
    """That of the white noise which is as strong in coarser detail. It is never less than `white`."""


class Photons(NamedTuple):
    """A value v has the variance `gain` v + `base`. A camera's offset makes `base` negative."""

    gain: float
    base: float

    @property
    def black(self) -> float:
        """The value at which no light arrives."""
        return max(-self.base / self.gain, 0)

    @property
    def read(self) -> float:
        """The standard deviation at black."""
        return max(self.base, 0) ** 0.5


def estimate_noise(pixels: np.ndarray) -> Noise | None:
    """For H x W x C pixels, which are NaN where unseen. None if there are too few of them."""
    if (blocks := _whole_blocks(pixels)) is None:
        return None
    # Clipping and drawn-in areas hide the noise.
    lowest, highest = blocks.min((2, 3)), blocks.max((2, 3))
    honest = ((lowest > lowest.min()) & (highest < highest.max()) & (highest > lowest)).all(1)
    cosines = dctn(blocks[honest] if honest.sum() >= LEAST_BLOCKS else blocks, axes=(1, 2, 3), norm="ortho")
    brightness = _noise_of(cosines[:, 0])
    if pixels.shape[2] == 1:
        return brightness
    # Texture is nearly all in the brightness, and noise that differs between the channels is as strong in the colour.
    colour = _noise_of(cosines[:, 1:].reshape(-1, *cosines.shape[2:]))
    own = colour.white > 0.7 * colour.correlated and colour.white > max(0.1 * brightness.white, ROUNDING)
    white = colour.white if own else max(colour.white, brightness.white / np.sqrt(3))
    grain = min(brightness.correlated, max(2 * brightness.white, 3 * colour.correlated))
    return Noise(white, white if own else max(white, colour.correlated, grain))


def _noise_of(cosines: np.ndarray) -> Noise:
    side = cosines.shape[1]
    frequency = np.add(*np.indices((side, side)))
    coarse, fine = (frequency > 0) & (frequency < side), frequency >= side + side // 4
    white = _spread(cosines[_flattest(cosines[:, coarse], FLATTEST_SHARE)][:, fine])
    if side < SIDES[0] or len(cosines) < 4 * LEAST_BLOCKS:
        return Noise(white, white)

    middle = frequency == 3
    ranked = cosines[_flattest(cosines[:, coarse & ~middle], 1)]
    tenth = max(LEAST_BLOCKS, len(ranked) // 10)
    flat, next_flat, usual = ranked[:tenth], ranked[tenth : 3 * tenth], ranked[len(ranked) // 3 : -len(ranked) // 3]
    (middle_0, middle_1), (fine_0, fine_1) = (
        [_spread(group[:, band]) ** 2 for group in (flat, usual)] for band in (middle, fine)
    )
    if np.sqrt(middle_0) > EVEN * _spread(next_flat[:, middle]):
        return Noise(white, np.clip(np.sqrt(middle_0), white, max(MOST_CORRELATED, 3 * white)))
    # Texture adds to both bands in proportion, so follow that line down to where they are equal, as for white noise.
    share = np.clip(0.8 * (fine_1 - fine_0) / max(middle_1 - middle_0, 1e-30), 0, 0.5)
    white = np.sqrt(np.clip((fine_0 - share * middle_0) / (1 - share), 0.1 * white**2, white**2))
    return Noise(white, white)


def estimate_photons(pixels: np.ndarray) -> Photons | None:
    """None unless the noise is white, and its variance rises clearly and in proportion to the brightness."""
    blocks = _whole_blocks(pixels)
    if blocks is None or blocks.shape[2] < SIDES[0]:
        return None
    blocks = blocks.reshape(-1, *blocks.shape[2:]).astype(float)
    highest = blocks.max((1, 2))
    blocks = blocks[(highest < highest.max()) & (highest > blocks.min((1, 2)))]
    if len(blocks) < 4 * LEAST_BLOCKS:
        return None
    power, frequency = dctn(blocks, axes=(1, 2), norm="ortho") ** 2, np.add(*np.indices(blocks.shape[1:]))
    # Fine cosines see little of a block's edges, so its brightness is weighted as they are.
    waves = idctn(
        np.eye(frequency.size).reshape(-1, *frequency.shape)[frequency.ravel() >= 8], axes=(1, 2), norm="ortho"
    )
    brightness = np.tensordot(blocks, np.square(waves).mean(0))
    detail, fine, finest = (
        power[:, (low <= frequency) & (frequency < high)].mean(1) for low, high in ((1, 8), (8, 11), (11, 15))
    )
    ranks = np.array([len(blocks) * (1 - share) for share in BRIGHTER if share * len(blocks) >= LEAST_BLOCKS / 2])
    bins = [each[detail[each] <= np.median(detail[each])] for each in np.split(brightness.argsort(), ranks.astype(int))]
    means, fine, finest = (np.array([values[each].mean() for each in bins]) for values in (brightness, fine, finest))
    variances = (18 * fine + 10 * finest) / 28  # by their numbers of cosines
    if (
        finest.min() <= 0
        or variances[-2:].min() < LEAST_RISE * variances[0]
        or np.quantile(fine / (finest + 0.01 * finest.max()), 0.4) > 1.25
    ):
        return None
    unit = variances + 0.01 * variances.max()  # a few single photons on black follow no line
    gain, base = np.polyfit(means, variances, 1, w=np.sqrt([len(each) for each in bins]) / unit)
    return Photons(gain, base) if np.median(np.abs(gain * means + base - variances) / unit) < 0.12 else None


def _whole_blocks(pixels: np.ndarray) -> np.ndarray | None:
    """(count, C, side, side), spread over the image. Masks with few whole blocks take small ones."""
    for side in SIDES:
        if min(pixels.shape[:2]) >= side:
            step = max(side // 3, int(np.sqrt(pixels.size / MOST_BLOCKS))) | 1  # odd, so as not to follow JPEG's grid
            windows = np.lib.stride_tricks.sliding_window_view(pixels, (side, side), axis=(0, 1))
            blocks = windows[::step, ::step].reshape(-1, pixels.shape[2], side, side)
            blocks = blocks[~np.isnan(blocks).any((1, 2, 3))]
            if len(blocks) >= (LEAST_BLOCKS if side > SIDES[-1] else 4):
                return blocks
    return None


def _flattest(cosines: np.ndarray, share: float) -> np.ndarray:
    return np.argsort(np.square(cosines).sum(1))[: max(LEAST_BLOCKS, int(share * len(cosines)))]


def _spread(cosines: np.ndarray) -> float:
    return float(np.median(np.abs(cosines)) / MEDIAN_OF_NORMAL)
