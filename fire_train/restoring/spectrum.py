"""How well a kernel explains a picture, judged by the picture's power spectrum.

A blurred picture has almost no power at the frequencies that its kernel removes. What is found there is noise of any
kind, compression, or the kernel's own error. So the power at frequency f is fitted as |K(f)|^2 S(f) + N(f), where K is
the kernel's spectrum, S the scene's, and N the rest. S and N are smooth, and S falls at least as a power law does.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import fftfreq, irfft2, rfft2, rfftfreq
from scipy.optimize import least_squares
from scipy.special import digamma

SMALLEST_SIDE, TILE, MOST_TILES = 48, 512, 2  # the last along each axis
FREQUENCIES = 5000  # that are fitted; the fine ones are many, and are thinned out
GRAINS = (0.7, 1.5)  # pixels: the widths of the correlated noises of which N is made
LEAST_GAIN = 0.015  # in the mean squared error of the logarithm, for N to be more than white noise
SCENE_TERMS = 9
LEVELS = np.geomspace(1e-5, 1, 300)[:, None]


class Fit(NamedTuple):
    white: float
    """The standard deviation of the white noise."""
    level: float
    """The white noise to assume so that a Wiener filter errs least under all of N."""
    mismatch: float
    """The kernel's error as a share of an unblurred scene: 0.05 for a measured kernel, and near 1 for a wrong one."""
    cost: float
    scene: np.ndarray


class Spectrum:
    """Of the brightness of H x W x C pixels, in a few large tiles that fade out at their edges."""

    def __init__(self, pixels: np.ndarray, reach: int) -> None:
        self.shape = rows, columns = tuple(min(side, max(TILE, 4 * reach)) for side in pixels.shape[:2])
        window = np.outer(_fading(rows), _fading(columns))
        window /= np.linalg.norm(window)
        tiles = [
            pixels[top : top + rows, left : left + columns].sum(2, dtype=float) / np.sqrt(pixels.shape[2])
            for top in _starts(pixels.shape[0], rows)
            for left in _starts(pixels.shape[1], columns)
        ]
        self.tiles = rfft2([(tile - np.average(tile, weights=window)) * window for tile in tiles])
        self.overlap = irfft2(np.abs(rfft2(window)) ** 2, self.shape)
        self.down, self.across = np.broadcast_arrays(fftfreq(rows)[:, None], rfftfreq(columns))
        self.radius = np.hypot(self.down, self.across).clip(1e-3)

        self.lowest = max(min(0.025, 0.5 / reach), 3 / min(self.shape))
        chance = (self.radius > self.lowest) * self.radius**-1.5
        chance = np.minimum(chance * FREQUENCIES / chance.sum(), 1)
        self.chosen = np.random.default_rng(0).random(chance.shape) < chance
        self.weights = 1 / chance[self.chosen]
        power = np.square(np.abs(self.tiles[:, self.chosen])).mean(0) + 1e-14
        self.log_power = np.log(power) + np.log(len(tiles)) - digamma(len(tiles))  # which makes it unbiased

    def fit(self, kernel: np.ndarray) -> Fit:
        """The window widens the kernel's zeros, so |K|^2 is smoothed as the picture's power is."""
        gain = rfft2(irfft2(np.abs(rfft2(kernel, self.shape)) ** 2, self.shape) * self.overlap).real
        plain, full = (self._fit(gain[self.chosen].clip(1e-12), only_white) for only_white in (True, False))
        return full if full.cost < plain.cost - LEAST_GAIN else plain

    def roughness(self, kernel: np.ndarray, fit: Fit) -> float:
        """The mean slope of the Wiener solution. A kernel that is turned by half fits the power as well, but rings."""
        blur, scene = rfft2(kernel, self.shape), np.exp(self._scene_terms(np.s_[:]) @ fit.scene)
        solution = self.tiles * blur.conj() / (np.abs(blur) ** 2 + (2 * fit.level) ** 2 / scene.clip(1e-30))
        slopes = (irfft2(solution * 1j * np.sin(2 * np.pi * f), self.shape) for f in (self.down, self.across))
        return float(np.hypot(*slopes).mean())

    def _scene_terms(self, where: np.ndarray | slice) -> np.ndarray:
        """log S is a sum of these: a power law, a lens's softness, and how both depend on the direction."""
        radius, angle = self.radius[where], np.arctan2(self.down[where], self.across[where])
        slope, turns = -np.log(radius / 0.1), [wave(n * angle) for n in (2, 4) for wave in (np.cos, np.sin)]
        return np.stack([np.ones_like(slope), slope, -10 * radius**2, *turns, slope * turns[0], slope * turns[1]], -1)

    def _fit(self, gain: np.ndarray, only_white: bool) -> Fit:
        radius, terms = self.radius[self.chosen], self._scene_terms(self.chosen)
        noises = np.exp(-np.square(2 * np.pi * np.outer(radius, (0, *GRAINS))))
        wrong = 1 - np.exp(-np.square(radius / (2.4 * self.lowest)))  # any kernel keeps the coarsest detail
        count = 1 if only_white else noises.shape[1] + 1

        def parts(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scene = np.exp((terms @ numbers[:SCENE_TERMS]).clip(-80, 80))
            return scene, np.column_stack([noises, scene * wrong])[:, :count] * np.exp(numbers[SCENE_TERMS:])

        def errors(numbers: np.ndarray) -> np.ndarray:
            scene, rest = parts(numbers)
            return np.log(gain * scene + rest.sum(1)) - self.log_power

        def slopes(numbers: np.ndarray) -> np.ndarray:
            scene, rest = parts(numbers)
            of_scene = gain * scene + rest[:, noises.shape[1] :].sum(1)
            return np.column_stack([terms * of_scene[:, None], rest]) / (gain * scene + rest.sum(1))[:, None]

        floor = np.median(self.log_power[radius > 0.4])
        coarse = (self.log_power - np.log(gain) - 2 * terms[:, 1])[radius < 2.4 * self.lowest]
        start = np.r_[np.median(coarse), 2, 0.1, np.zeros(SCENE_TERMS - 3), [floor, floor - 1, floor - 1, -8][:count]]
        least = np.r_[-np.inf, 0, 0, np.full(SCENE_TERMS - 3, -3), np.full(count, -40)]
        most = np.r_[np.inf, 12, np.inf, np.full(SCENE_TERMS - 3, 3), np.full(count, 10)]
        found = least_squares(errors, start, slopes, (least, most), ftol=1e-4, max_nfev=40)

        scene, rest = parts(found.x)
        passed = gain * scene
        wiener_errors = (scene * (LEVELS**4 + passed * rest.sum(1)) / (passed + LEVELS**2) ** 2) @ self.weights
        white, mismatch = np.exp(found.x[[SCENE_TERMS, -1]] / 2)
        level, cost = LEVELS[wiener_errors.argmin(), 0], 2 * found.cost / len(radius)
        return Fit(white, level, 0 if only_white else mismatch, cost, found.x[:SCENE_TERMS])


def _fading(side: int) -> np.ndarray:
    """Tukey's window."""
    from_edge = np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5
    return np.sin(np.pi / 2 * np.minimum(from_edge / (0.3 * side), 1)) ** 2


def _starts(length: int, side: int) -> list[int]:
    count = min(length // side, MOST_TILES)
    return [(2 * n + 1) * length // (2 * count) - side // 2 for n in range(count)]
