"""How noisy a measurement is."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.fft import dctn

from fire_train.problem import noise_in_rgb

SIDES = (8, 4, 2)
LEAST_BLOCKS, MOST_BLOCKS = 64, 200_000
FLATTEST_SHARE = 0.15
MEDIAN_OF_NORMAL = 0.6745  # of its absolute value
JPEG_NOISE = 0.0025  # over the root of the mean quantisation step: the best value on blurred BSDS500 photos


def estimate_noise(pixels: np.ndarray, observed: np.ndarray | None = None) -> float | None:
    """The standard deviation of white noise in H x W x C pixels in [0, 1], or None if there are too few of them.

    It is read from the finest cosines of the blocks whose coarse ones are emptiest (Ponomarenko et al. 2007).
    The two are independent for noise, so that choice does not bias it. Masks with few whole blocks take small ones.
    """
    pixels = pixels if observed is None else np.where(observed[..., None], pixels, np.nan)
    for side in SIDES:
        blocks = _blocks(pixels, side)
        blocks = blocks[~np.isnan(blocks).any((1, 2))]
        if len(blocks) >= (LEAST_BLOCKS if side > SIDES[-1] else 4):
            break
    else:
        return None
    # Clipping and drawn-in areas hide the noise.
    honest = (blocks.min((1, 2)) > 0) & (blocks.max((1, 2)) < 1) & (np.ptp(blocks, axis=(1, 2)) > 0)
    cosines = dctn(blocks[honest] if honest.sum() >= LEAST_BLOCKS else blocks, axes=(1, 2), norm="ortho")
    frequency = np.add(*np.indices((side, side)))
    coarse, fine = cosines[:, (frequency > 0) & (frequency < side)], cosines[:, frequency >= side + side // 4]
    flattest = np.argsort(np.square(coarse).sum(1))[: max(LEAST_BLOCKS, int(FLATTEST_SHARE * len(coarse)))]
    return float(np.median(np.abs(fine[flattest])) / MEDIAN_OF_NORMAL)


def compression_noise(path: Path, gray: bool) -> float:
    """JPEG wipes out the fine noise that `estimate_noise` reads, and leaves errors of its own in the detail."""
    if path.suffix.lower() not in (".jpg", ".jpeg", ".jfif"):
        return 0.0
    with Image.open(path) as image:
        steps = getattr(image, "quantization", {}).get(0, [0])
    return JPEG_NOISE * float(np.sqrt(np.mean(steps))) / noise_in_rgb(1, gray)


def _blocks(pixels: np.ndarray, side: int) -> np.ndarray:
    """(count, side, side), spread over the image and its channels. They lie across JPEG's blocks, not on them."""
    pixels = pixels[side // 2 :, side // 2 :]
    if min(pixels.shape[:2]) < side:
        return np.empty((0, side, side))
    step = side * max(1, int(np.sqrt(pixels.size / side**2 / MOST_BLOCKS)))
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (side, side), axis=(0, 1))
    return windows[::step, ::step].reshape(-1, side, side)
