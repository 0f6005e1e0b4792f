"""Which values of a picture were seen, where the picture itself must help to decide."""

import numpy as np

from fire_train.degradations.mask_files import MaskFile
from fire_train.errors import FireTrainError
from fire_train.images.files import is_gray

BLANK = 0.99  # of a region has one value, if it was painted over or never measured
MOST_WHITE_HOLES = 0.3  # of the picture; holes that are neither blank nor few could be either colour


def good_pixels(mask: MaskFile, pixels: np.ndarray, holes: str | None, notes: list[str]) -> np.ndarray:
    """Some programs paint the holes white, and some black. They are the part that is blank, or else the smaller."""
    if holes is None and not mask.by_alpha:
        in_white, in_black = (_is_blank(pixels[part]) for part in (mask.white, mask.black))
        share = mask.white.sum() / (mask.white.sum() + mask.black.sum())
        if in_white == in_black and MOST_WHITE_HOLES < share < 0.5:
            raise FireTrainError(
                f"The mask {mask.options.file} is {share:.0%} white, and either colour could mark the holes. "
                "Give problem.holes=black or problem.holes=white."
            )
        if in_white > in_black or (in_white == in_black and share < 0.5):
            notes.append("the mask's white is taken for the holes. problem.holes=black says otherwise.")
            holes = "white"
    return mask.black if holes == "white" else mask.white


def _is_blank(values: np.ndarray) -> bool:
    values = values[:: len(values) // 100_000 + 1]
    return bool((values == np.median(values, axis=0)).all(1).mean() >= BLANK)


def bayer_mosaic(pixels: np.ndarray, pattern: str | None, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """RGB pixels and which of their values are measured, from a gray mosaic or from RGB that is blank elsewhere."""
    if min(pixels.shape[:2]) < 2:
        raise FireTrainError("A mosaic needs at least two rows and two columns.")
    height, width = (side // 2 * 2 for side in pixels.shape[:2])
    sites = [pixels[row:height:2, column:width:2].astype(np.float32) for row, column in np.ndindex(2, 2)]
    if pattern is None and is_gray(pixels):
        # The two greens are alike. Nothing tells red from blue.
        green_first = np.abs(sites[0] - sites[3]).mean() < np.abs(sites[1] - sites[2]).mean()
        pattern, other = ("gbrg", "grbg") if green_first else ("bggr", "rggb")
        notes.append(
            f"the pattern is taken to be {pattern}. If red and blue are swapped, give problem.pattern={other}."
        )
    elif pattern is None:
        light = np.array([np.abs(site).mean((0, 1)) for site in sites])
        if (np.sort(light)[:, 1] > 0.5 * light.max(1)).any():
            raise FireTrainError(
                "This image has all three colours at each pixel, so it is no mosaic. "
                "To keep one at each and restore the others all the same, give problem.pattern=rggb or so."
            )
        pattern = "".join("rgb"[colour] for colour in light.argmax(1))
    rows, columns = (np.arange(side) % 2 for side in pixels.shape[:2])
    seen = (np.array(list(pattern)).reshape(2, 2, 1) == np.array(list("rgb")))[rows[:, None], columns]
    return np.broadcast_to(pixels, seen.shape), seen
