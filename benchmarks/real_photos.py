"""`restore` on photos whose blur does not wrap around, and on large ones.

python -m benchmarks.real_photos BUNDLE IMAGES KERNELS OUT [--small]

SciPy blurs each image with the next kernel in the folder KERNELS, keeping only what the whole kernel covers. The
result gets noise of 0.01 and is saved at 8 bits. The large photos are mosaics of the images, and --small leaves
them out. OUT must be new.
"""

import itertools
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.signal import fftconvolve

import fire_train as api
from benchmarks.commands import fire_train
from fire_train.degradations.kernel_files import read_kernels
from fire_train.images.files import read_image, write_image
from fire_train.images.finding import find_images
from fire_train.networks import tiling

EDGE = 16
SIZES = ((1400, 1800), (3000, 4000))  # height and width


def photograph(scene: np.ndarray, kernel: Path, path: Path) -> np.ndarray:
    """Writes the measurement, and returns its truth."""
    (taps,) = read_kernels(kernel)
    blurred = fftconvolve(scene, taps[..., None].astype(np.float32), "valid", axes=(0, 1))
    write_image(path, blurred + 0.01 * np.random.default_rng(0).standard_normal(blurred.shape, np.float32))
    top, left = ((side - 1) // 2 for side in taps.shape)
    return scene[top : top + blurred.shape[0], left : left + blurred.shape[1]]


def scores(path: Path, truth: np.ndarray) -> tuple[float, float]:
    """PSNR of the whole image, and of its edges alone."""
    error, edge = np.square(read_image(path) - truth), np.ones(truth.shape[:2], bool)
    edge[EDGE:-EDGE, EDGE:-EDGE] = False
    return -10 * np.log10(error.mean(dtype=float)), -10 * np.log10(error[edge].mean(dtype=float))


def mosaic(scenes: list[np.ndarray], height: int, width: int) -> np.ndarray:
    rows, columns = (min(sides) for sides in zip(*(sorted(scene.shape[:2]) for scene in scenes), strict=True))
    flat = (scene if scene.shape[0] <= scene.shape[1] else np.rot90(scene) for scene in itertools.cycle(scenes))
    strips = [
        np.hstack([next(flat)[:rows, :columns] for _ in range(0, width, columns)]) for _ in range(0, height, rows)
    ]
    return np.vstack(strips)[:height, :width]


def main(bundle: str, images: str, kernels: str, folder: str, large: bool = True) -> None:
    out, files = Path(folder), sorted(Path(kernels).iterdir())
    out.mkdir(parents=True)
    scenes, results = [read_image(path) for _, path in find_images([images])], []
    for number, (scene, kernel) in enumerate(zip(scenes, itertools.cycle(files))):
        truth = photograph(scene, kernel, blurred := out / f"{number}.png")
        (restored,) = api.restore(blurred, prior=bundle, problem={"name": "blur", "kernel": kernel})
        results.append([*scores(blurred, truth), *scores(restored, truth)])
    before, edges_before, after, edges_after = map(fmean, zip(*results, strict=True))
    print(f"{len(scenes)} photos: {before:.2f} to {after:.2f} dB; edges {edges_before:.2f} to {edges_after:.2f} dB")
    print(f"Least gain: {min(row[2] - row[0] for row in results):.2f} dB", flush=True)

    kernel, reach = files[0], len(next(read_kernels(files[0]))) - 1
    for height, width in SIZES if large else ():
        truth = photograph(mosaic(scenes, height + reach, width + reach), kernel, photo := out / f"{width}.png")
        keys = ["problem=blur", f"problem.kernel={kernel}"]
        cost = fire_train("restore", photo, f"prior={bundle}", *keys)
        blurred, tiled = (scores(out / f"{width}{end}.png", truth)[0] for end in ("", "-restored"))
        print(f"{width} x {height}: {blurred:.2f} to {tiled:.3f} dB, {cost.seconds:.0f} s, {cost.gigabytes:.2f} GB")
        if (height, width) == SIZES[0]:
            tiling.LARGEST_WHOLE_IMAGE = height * width * 4
            problem = {"name": "blur", "kernel": kernel}
            (whole,) = api.restore(photo, prior=bundle, problem=problem, tile=4096, out=out / "whole.png")
            print(f"Without tiles: {scores(whole, truth)[0]:.3f} dB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:5], large="--small" not in sys.argv[5:])
