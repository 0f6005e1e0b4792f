"""From a picture of a point to a kernel. Each step acts only on clear evidence, so a clean kernel passes unchanged."""

from collections.abc import Callable

import numpy as np

from fire_train.config.operators import MAX_KERNEL_SIZE

Tell = Callable[[str], None]

SMALLEST_FRAMED = 7  # a smaller kernel has no border to judge by
SMALLEST_MEASURED = 9  # a smaller kernel has no room for a background around it
LEAST_BACKGROUND = 0.01  # of the sum
SIGNIFICANT = 4.5  # standard deviations of the background
LEAST_OFFSET = 2  # pixels; the grids of a 4-fold reduction differ by 1.5
NEGLIGIBLE, MOST_LOST = 0.001, 0.02  # of the light, when a frame is trimmed


def cleaned(kernel: np.ndarray, tell: Tell) -> np.ndarray:
    """`kernel` bright on black, with no background, and in a frame within the limit if its light allows."""
    if min(kernel.shape) >= SMALLEST_FRAMED:
        if _is_on_the_corner(kernel):
            tell("the kernel is centred on the corner, as for an FFT, and is moved to the middle.")
            kernel = np.fft.fftshift(kernel)
        if _is_dark_on_white(kernel):
            tell("the kernel is dark on white, and is inverted.")
            kernel = kernel.max() - kernel
    if min(kernel.shape) >= SMALLEST_MEASURED:
        kernel = _without_background(kernel, tell)
    return trimmed(centred(kernel, tell)) if max(kernel.shape) > MAX_KERNEL_SIZE and kernel.sum() > 0 else kernel


def centred(kernel: np.ndarray, tell: Tell) -> np.ndarray:
    """People centre a kernel on its peak, its mean or its extent. One that is centred on none is, on its extent."""
    centre, light = np.array(kernel.shape) // 2, kernel.clip(0)
    profiles = [light.sum(axis) / light.sum() for axis in (1, 0)]
    peak = np.unravel_index(kernel.argmax(), kernel.shape)
    mean = [profile @ np.arange(len(profile)) for profile in profiles]
    middle = [np.flatnonzero(profile)[[0, -1]].mean() for profile in profiles]
    if any(profile[0] or profile[-1] for profile in profiles):  # the frame has cut off a tail
        middle = [np.searchsorted(profile.cumsum(), (0.01, 0.99)).mean() for profile in profiles]
    if min(np.abs(point - centre).max() for point in (peak, mean, middle)) < LEAST_OFFSET:
        return kernel
    down, across = np.floor(middle).astype(int) - centre
    tell(f"the kernel lies {down:+} rows and {across:+} columns off centre, and is centred so the picture stays put.")
    return np.pad(kernel, [(max(-2 * offset, 0), max(2 * offset, 0)) for offset in (down, across)])


def trimmed(kernel: np.ndarray) -> np.ndarray:
    """Without the empty margins of its frame. The centre stays where it is."""
    rows, columns = (np.abs(np.arange(side) - side // 2) for side in kernel.shape)
    distance, light = np.maximum(rows[:, None], columns), np.abs(kernel)
    beyond = 1 - np.bincount(distance.ravel(), light.ravel()).cumsum() / light.sum()
    reach = int(np.argmax(beyond < NEGLIGIBLE)) + 2
    if reach > MAX_KERNEL_SIZE // 2 and beyond[: MAX_KERNEL_SIZE // 2 + 1][-1] < MOST_LOST:
        reach = MAX_KERNEL_SIZE // 2
    return kernel[rows <= reach][:, columns <= reach]


def _is_on_the_corner(kernel: np.ndarray) -> bool:
    """The first row and column cross the kernel, and the middle ones miss it."""
    light = (kernel - np.median(kernel)).clip(0)
    light = light * (light > 0.05 * light.max())
    return all(profile[len(profile) // 2] < 0.02 * profile[0] for profile in (light.sum(0), light.sum(1)))


def _is_dark_on_white(kernel: np.ndarray) -> bool:
    bright = kernel > kernel.max() - 0.25 * np.ptp(kernel)
    border = np.concatenate([bright[0], bright[-1], bright[:, 0], bright[:, -1]])
    return border.mean() > 0.85 and bright[np.ix_((0, -1), (0, -1))].sum() >= 2 and not bright[2:-2, 2:-2].all()


def _without_background(kernel: np.ndarray, tell: Tell) -> np.ndarray:
    """A measured point stands on a camera's offset and in its noise, which may be clipped at black.

    A blur's own tail falls from the middle of an edge to the corners, or has dark rings that are the same on opposite
    sides. A background does neither. The highest and lowest patches are ignored, since a motion path may end in one.
    """
    patches = _border_patches(kernel)
    means, spreads = (np.array([measure(patch) for patch in patches]) for measure in (np.mean, np.std))
    corners, middles = np.sort(means[[0, 2, 5, 7]]), np.sort(means[[1, 3, 4, 6]])
    level, spread, fall = float(np.median(means)), float(np.median(spreads)), abs(middles[2] - corners[1])
    height = kernel.max() - level
    unlike = np.median([patch.std() for patch in _border_patches(kernel - kernel[::-1, ::-1])])
    rough = np.median([np.diff(patch, 2, np.argmax(patch.shape)).std() for patch in patches if max(patch.shape) > 2])
    if (
        LEAST_BACKGROUND * (kernel - level).sum() < spread * kernel.size
        and max(fall, 1e-6 * height) < spread < min(unlike, rough, height / (2 * SIGNIFICANT))
        and np.sort(spreads)[1] > 0.4 * spread
    ):
        tell("the noisy background around the kernel is taken off.")
        offset = np.median(np.concatenate([patch.ravel() for patch in patches]))
        return (kernel - offset) * _support(kernel - level, spread)
    even = fall < min(0.3 * level, 0.1 * height) and np.quantile(kernel, 0.05) > 0.4 * level
    if even and LEAST_BACKGROUND * kernel.sum() < level * kernel.size < kernel.sum():
        tell(f"an even background, {level * kernel.size / kernel.sum():.0%} of the kernel's sum, is taken off.")
        return kernel - level
    return kernel


def _border_patches(kernel: np.ndarray) -> list[np.ndarray]:
    """The corners and the middles of the edges, row by row."""
    depth = max(2, min(kernel.shape) // 8)
    rows, columns = (
        (slice(depth), slice(side // 2 - depth, side // 2 + depth), slice(-depth, None)) for side in kernel.shape
    )
    return [kernel[rows[n // 3], columns[n % 3]] for n in range(9) if n != 4]


def _support(kernel: np.ndarray, noise: float) -> np.ndarray:
    """Where the kernel stands out from the noise, once smoothed. Specks with little light are noise too."""
    from scipy import ndimage

    smooth = ndimage.gaussian_filter(kernel, 1, mode="constant")  # which leaves 0.28 of white noise
    parts, count = ndimage.label(smooth > SIGNIFICANT * 0.28 * noise, np.ones((3, 3)))
    light = ndimage.sum_labels(kernel, parts, np.arange(1, count + 1))
    return ndimage.binary_dilation(np.isin(parts, 1 + np.flatnonzero(light > 0.02 * light.max(initial=0))))
