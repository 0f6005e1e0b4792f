"""One noise level for all that the model does not explain, and the blur that the picture bears out."""

import math
from typing import NamedTuple

import numpy as np

from fire_train.restoring.contradiction import MEASURED, borne_out
from fire_train.restoring.measurements import Measurement
from fire_train.restoring.noise import Noise, estimate_noise
from fire_train.restoring.spectrum import SMALLEST_SIDE, Fit, Spectrum

LEAST_NOISE = 0.001
MOST_PASSED = 0.1  # a kernel that passes more of every frequency leaves none at which to look
OF_COMPRESSION = 0.65  # much of JPEG's error is detail that is lost, and that nothing can remove
OF_CORRELATED = 0.5
OF_UNEXPLAINED, MOST_UNEXPLAINED = 1.9, 0.02


class Assessment(NamedTuple):
    noise: float | None
    """None if there are too few pixels to tell."""
    kernel: np.ndarray | None
    doubt: str | None = None
    beyond_white: float = 1
    """The factor by which `noise` exceeds the white noise, where the kernel shows that."""
    whitening: np.ndarray | None = None


def assess(measurement: Measurement, compression: float, trust: bool) -> Assessment:
    """The pixels run from about 0 to 1, and `compression` is JPEG's error in the same unit."""
    kernel = measurement.kernel
    if (shown := _shown_noise(measurement)) is None:
        return Assessment(None, kernel)
    alone = max(_without_kernel(measurement, shown, compression), OF_COMPRESSION * compression, LEAST_NOISE)
    side = min(measurement.pixels.shape[:2])
    if kernel is None or not measurement.is_blurred or side < max(SMALLEST_SIDE, 1.5 * max(kernel.shape)):
        return Assessment(alone, kernel)

    if np.abs(np.fft.rfft2(kernel, [4 * length for length in kernel.shape], (0, 1))).min() > MOST_PASSED:
        return Assessment(alone, kernel)

    unseen = np.zeros(measurement.pixels.shape[:2], bool) if measurement.seen is None else ~measurement.seen[..., 0]
    if measurement.clipped is not None:
        unseen |= measurement.clipped.any(2)
    spectrum = Spectrum(measurement.pixels, max(kernel.shape), unseen)
    fit, doubt, most = spectrum.fit(kernel), None, max(shown.correlated, 2.2 * compression, LEAST_NOISE)
    if not trust:
        kernel, fit, doubt = borne_out(spectrum, kernel, fit, most)
    if kernel is None:
        return Assessment(alone, None, doubt)
    # Only noise is worth whitening: JPEG's error and the kernel's follow the scene.
    told, is_noise = _told(fit, shown), not compression and fit.level < max(1.5 * shown.correlated, 0.03)
    whitening = fit.whitening(told) if is_noise and fit.level > max(2.5 * fit.white, MEASURED) else None
    return Assessment(told, kernel, doubt, max(told / fit.white, 1), whitening)


def _without_kernel(measurement: Measurement, shown: Noise, compression: float) -> float:
    """Texture can pass for correlated noise, above all in a small or compressed picture."""
    if measurement.factor > 1 or measurement.seen is not None:
        return shown.white if shown.correlated < 1.5 * shown.white else shown.white / 2
    correlated = min(shown.correlated, 3 * shown.white + compression) if compression else shown.correlated
    return math.hypot(shown.white, OF_CORRELATED * math.sqrt(correlated**2 - shown.white**2))


def _told(fit: Fit, shown: Noise) -> float:
    """A prior sees through more of a large error than the Wiener filter does by which the fit judges it."""
    white = max(min(fit.white, 2 * shown.white), shown.white / 2, LEAST_NOISE)
    rest = math.sqrt(max(fit.level**2 - min(fit.white, white) ** 2, 0))
    return math.hypot(white, OF_UNEXPLAINED * rest / (1 + rest / MOST_UNEXPLAINED))


def _shown_noise(measurement: Measurement) -> Noise | None:
    pixels = measurement.known()
    if measurement.cell.name == "demosaic":  # each of the four sites is a small gray picture
        height, width = (side // 2 * 2 for side in pixels.shape[:2])
        mosaic = np.nanmax(pixels[:height, :width], axis=2, keepdims=True)
        pixels = np.vstack([mosaic[row::2, column::2] for row, column in np.ndindex(2, 2)])
    return estimate_noise(pixels)
