"""Whether a picture bears out the blur that the user gave, and what to undo if it does not."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fire_train.restoring.spectrum import USUAL_MISFIT, Fit, Spectrum

MOST_UNEXPLAINED = 1.7  # times the noise that the picture shows by itself
MEASURED = 0.008  # a measured kernel leaves less than this unexplained
WRONG = 0.045  # and a kernel that leaves more does more harm than good
HOPELESS = 0.15  # only white noise can account for this much
RINGING = 0.015  # the right kernel's solution is 2 to 13% smoother than that of its half turn
CHANCE = 5  # over the side in pixels: by how much two solutions may differ for no reason
NARROWINGS = (0.85, 0.75, 0.65, 0.55, 0.45, 0.35, 0.25, 0.15)
LENS = 0.8  # pixels: a sharp photo is blurred by nearly this much
TURNS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "flipped top to bottom": np.flipud,
    "transposed": np.transpose,
    "turned a quarter to the left": np.rot90,
}
HALF_TURNS = {
    "": "turned by 180 degrees, as for a correlation",
    "flipped top to bottom": "flipped left to right",
    "transposed": "transposed and turned by 180 degrees",
    "turned a quarter to the left": "turned a quarter to the right",
}


class Finding(NamedTuple):
    kernel: np.ndarray | None
    """The blur that the picture bears out, if any."""
    fit: Fit
    doubt: str | None = None
    """What is wrong with the given kernel, as a clause."""


def borne_out(spectrum: Spectrum, kernel: np.ndarray, fit: Fit, shown_noise: float) -> Finding:
    """`fit` is that of `kernel`. Undoing a blur that did not happen leaves a picture far worse than it was."""
    allowed = max(min(MOST_UNEXPLAINED * shown_noise, HOPELESS), MEASURED, 1.5 * fit.white)
    turn = ""
    if fit.level > allowed or fit.misfit > 2 * USUAL_MISFIT:
        fits = {name: spectrum.fit(_turned(kernel, name)) for name in TURNS}
        best = min(fits, key=lambda name: fits[name].misfit)
        if fits[best].level <= allowed and fits[best].misfit < 0.7 * fit.misfit - 0.05:
            kernel, fit, turn = _turned(kernel, best), fits[best], best
        elif fit.level > allowed:
            return _narrowed(spectrum, kernel, fit, allowed)
    opposite = _odd(kernel)[::-1, ::-1]
    margin = 1 + max(RINGING, CHANCE / np.sqrt(np.prod(spectrum.shape)))
    if spectrum.roughness(kernel, fit) > margin * spectrum.roughness(opposite, fit):
        kernel, turn = opposite, HALF_TURNS[turn]
    return Finding(kernel, fit, f"it fits the kernel only when that is {turn}" if turn else None)


def _narrowed(spectrum: Spectrum, kernel: np.ndarray, given: Fit, allowed: float) -> Finding:
    """The widest shrunken copy that explains the picture. Every picture bears out a blur of nothing."""
    sharp = spectrum.fit(np.ones((1, 1)))
    offsets = np.indices(kernel.shape).reshape(2, -1)
    width = np.sqrt(np.trace(np.cov(offsets, aweights=kernel.clip(0).ravel(), ddof=0)) / 2)
    for share in (share for share in NARROWINGS if share * width > LENS):
        fit = spectrum.fit(narrow := _shrunk(kernel, share))
        if fit.level < allowed and fit.misfit < min(sharp.misfit, given.misfit) + 0.01:
            return Finding(narrow, fit, f"it is sharper than that blur allows, and fits one {share:.0%} as wide")
    if given.level < max(WRONG, min(2.5 * allowed, HOPELESS)):
        return Finding(kernel, given, "it fits that blur only roughly" if given.level > 2.5 * allowed else None)
    return Finding(None, sharp, "it does not show that blur")


def _odd(kernel: np.ndarray) -> np.ndarray:
    """With its centre in the very middle, where turning leaves it."""
    return np.pad(kernel, [(0, 1 - side % 2) for side in kernel.shape])


def _turned(kernel: np.ndarray, turn: str) -> np.ndarray:
    return TURNS[turn](_odd(kernel))


def _shrunk(kernel: np.ndarray, share: float) -> np.ndarray:
    """Each value goes to the pixels around its new place. The kernel's mean position stays."""
    rows, columns = (
        np.maximum(1 - np.abs(np.arange(side)[:, None] - (mean + share * (np.arange(side) - mean))), 0)
        for side, mean in zip(kernel.shape, np.tensordot(np.indices(kernel.shape), kernel), strict=True)
    )
    return rows @ kernel @ columns.T
