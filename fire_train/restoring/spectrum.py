"""How well a kernel explains a picture, judged by the picture's power spectrum.

A blurred picture has almost no power at the frequencies that its kernel removes. What is found there is noise of any
kind, compression, or the kernel's own error. So the power at frequency f is fitted as |K(f)|^2 S(f) + N(f), where K is
the kernel's spectrum, S the scene's, and N the rest. S and N are smooth, and S falls at least as a power law does.
"""

from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import fftfreq, irfft2, rfft2, rfftfreq
from scipy.optimize import least_squares
from scipy.special import digamma, polygamma

SMALLEST_SIDE, TILE, MOST_TILES = 48, 512, 2  # the last along each axis
FREQUENCIES = 5000  # that are fitted; the fine ones are many, and are thinned out
GRAINS = (0.7, 1.5)  # pixels: the widths of the correlated noises of which N is made
LEAST_GAIN = 0.015  # in misfit, for N to be more than white noise
USUAL_MISFIT, OF_MISFIT = 0.15, 0.3  # and more of it, where the fit is worse than a photograph's
FADE = 16  # pixels
WHITENING_SIDE, WHITENING_GAINS = 15, (0.5, 4)
SCENE_TERMS = 9
LEVELS = np.geomspace(1e-5, 1, 300)[:, None]


class Fit(NamedTuple):
    white: float
    """The standard deviation of the white noise."""
    level: float
    """The white noise to assume so that a Wiener filter errs least under all of N."""
    misfit: float
    """The mean squared error of the power's logarithm, beyond what chance gives."""
    scene: np.ndarray
    """The weights of the terms of log S."""
    grains: np.ndarray
    """The power at frequency 0 of the white noise and of each correlated one."""

    def whitening(self, level: float) -> np.ndarray:
        """A small filter that makes the noise about white, at this level."""
        radius = np.hypot(fftfreq(WHITENING_SIDE)[:, None], rfftfreq(WHITENING_SIDE))
        gain = level / np.sqrt(_noises(radius)[..., : len(self.grains)] @ self.grains)
        return np.fft.fftshift(irfft2(gain.clip(*WHITENING_GAINS), (WHITENING_SIDE, WHITENING_SIDE)))


class Spectrum:
    """Of the brightness of H x W x C pixels, in a few large tiles. They fade out at their edges and near `unseen`."""

    def __init__(self, pixels: np.ndarray, reach: int, unseen: np.ndarray | None = None) -> None:
        self.shape = rows, columns = tuple(min(side, max(TILE, 4 * reach)) for side in pixels.shape[:2])
        tiles, windows = [], []
        for top, left in product(_starts(pixels.shape[0], rows), _starts(pixels.shape[1], columns)):
            part = np.s_[top : top + rows, left : left + columns]
            tile = pixels[part].sum(2, dtype=float) / np.sqrt(pixels.shape[2])
            window = _window(np.zeros(self.shape, bool) if unseen is None else unseen[part])
            tiles.append((tile - np.average(tile, weights=window)) * window)
            windows.append(window)
        self.tiles = rfft2(tiles)
        self.overlap = irfft2(np.square(np.abs(rfft2(windows))).mean(0), self.shape)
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
        # The spectrum of text or of a grid is not smooth, and N would gain by standing in for its peaks.
        return (
            full if plain.misfit - full.misfit > LEAST_GAIN + OF_MISFIT * max(full.misfit - USUAL_MISFIT, 0) else plain
        )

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
        noises = _noises(radius)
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
        misfit = 2 * found.cost / len(radius) - float(polygamma(1, len(self.tiles)))
        grains = np.exp(found.x[SCENE_TERMS:][: noises.shape[1]])
        return Fit(np.sqrt(grains[0]), LEVELS[wiener_errors.argmin(), 0], misfit, found.x[:SCENE_TERMS], grains)


def _noises(radius: np.ndarray) -> np.ndarray:
    return np.exp(-np.square(2 * np.pi * radius[..., None] * (0, *GRAINS)))


def _window(unseen: np.ndarray) -> np.ndarray:
    """Tukey's, with holes unless those would leave too little of it. Its squares sum to 1."""
    from_edge = (np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5 for side in unseen.shape)
    window = np.outer(*(_rising(distance / (0.3 * len(distance))) for distance in from_edge))
    if unseen.any():
        distance = cv2.distanceTransform((~unseen).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        holed = window * _rising(cv2.GaussianBlur(distance, (0, 0), 2) / FADE - 0.15)
        window = holed if holed.sum() > 0.02 * window.sum() else window
    return window / np.linalg.norm(window)


def _rising(share: np.ndarray) -> np.ndarray:
    return np.sin(np.pi / 2 * share.clip(0, 1)) ** 2


def _starts(length: int, side: int) -> list[int]:
    count = min(length // side, MOST_TILES)
    return [(2 * n + 1) * length // (2 * count) - side // 2 for n in range(count)]
