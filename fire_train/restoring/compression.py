"""JPEG's error, found in the pixels: a JPEG may have been cropped, turned and saved again under any name."""

import numpy as np
from scipy.fft import dct

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SIDE = 256  # of the part that is searched
COSINES = dct(np.eye(8, dtype=np.float32), axis=0, norm="ortho")
PROBED = ((0, 1), (1, 0), (1, 1), (0, 2), (2, 0))
USUAL_STEPS = 11 + 2.2 * np.add(*np.indices((8, 8))).clip(2, 9) ** 1.7 - 2.2 * 2**1.7  # about JPEG's own table
CANDIDATES = np.arange(2, 128, dtype=np.float32)[:, None]


def compression_error(pixels: np.ndarray) -> float:
    """The root mean square error that JPEG has left in 8-bit H x W x C pixels, in their levels, or 0.

    On JPEG's grid the cosines of each block are multiples of a step. Rounding the cosines of another grid to such
    steps makes an error like the one that was made.
    """
    top, left = (max(side - SIDE, 0) // 2 for side in pixels.shape[:2])
    part = pixels[top : top + SIDE, left : left + SIDE].astype(np.float32)
    luma = part @ LUMA if part.shape[2] == 3 else part[..., 0]
    if min(luma.shape) < 32:
        return 0.0
    down, across = max(np.ndindex(8, 8), key=lambda at: np.mean(np.abs(_cosines(luma, *at)) < 0.5))
    cosines = _cosines(luma, down, across)
    steps = [step for row, column in PROBED if (step := _step(cosines[:, row, column]))]
    if len(steps) < 3:
        return 0.0
    table = np.median(steps) / USUAL_STEPS[0, 1] * USUAL_STEPS
    other = _cosines(luma, (down + 4) % 8, (across + 4) % 8)
    return float(np.sqrt(np.mean(np.square(other - table * np.rint(other / table)))))


def _cosines(luma: np.ndarray, down: int, across: int) -> np.ndarray:
    rows, columns = (side // 8 - 1 for side in luma.shape)
    blocks = luma[down : down + 8 * rows, across : across + 8 * columns].reshape(rows, 8, columns, 8).swapaxes(1, 2)
    return COSINES @ blocks.reshape(-1, 8, 8) @ COSINES.T


def _step(values: np.ndarray) -> float | None:
    """The step of which `values` are multiples, beyond doubt."""
    counted = np.abs(values) > CANDIDATES / 2
    count = counted.sum(1).clip(1)
    agreement = (np.cos(2 * np.pi * values / CANDIDATES) * counted).sum(1) / count
    evidence = agreement * np.sqrt(2 * count) * (agreement > 0.3)
    return float(CANDIDATES[evidence.argmax(), 0]) if evidence.max() > 5 else None
