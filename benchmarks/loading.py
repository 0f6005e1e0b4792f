"""How fast crops come from the cache, and what a very large folder costs: `python -m benchmarks.loading`."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import psutil

from fire_train.data import open_data
from fire_train.runtime import terminal

BATCH = 64


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, FIRE_TRAIN_CACHE=f"{root}/cache"):
        yield Path(root, "images")


def crop_rate(images: int = 32, patch: int = 128, steps: int = 1000) -> dict[str, float]:
    """Crops a second on one core from 3-megapixel PNGs: through the loader, and by decoding a file for each."""
    rng = np.random.default_rng(0)
    with _scratch() as folder:
        folder.mkdir()
        for number in range(images):
            coarse = rng.integers(256, size=(300, 400, 3), dtype=np.uint8)
            cv2.imwrite(str(folder / f"{number}.png"), cv2.resize(coarse, (2000, 1500)))
        started = time.perf_counter()
        for number in range(4):
            cv2.imread(str(folder / f"{number}.png"))
        decoding = 4 / (time.perf_counter() - started)

        data = open_data([str(folder)], patch_size=patch, validation_images=0, white_level=None)
        started = time.perf_counter()
        crops = sum(len(batch) for batch in data.loader(0, range(steps), BATCH, range(BATCH), 0, False))
        return {"cached crops/s": crops / (time.perf_counter() - started), "decoding each, crops/s": decoding}


def large_folder(images: int = 100_000, side: int = 32, steps: int = 5000) -> dict[str, float]:
    """Seconds to the first batch, cold and on a restart, and the memory that the restarted process adds."""
    rng = np.random.default_rng(0)
    with _scratch() as folder:
        for number in range(images):
            (path := folder / str(number // 1000) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), rng.integers(256, size=(side, side, 3), dtype=np.uint8))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            cold = fresh.submit(_start, folder, side, 1).result()
            again = fresh.submit(_start, folder, side, steps).result()
    return {
        "first open, s": cold[0],
        "restart, s": again[0],
        "MB added at the first batch": again[1],
        f"MB added after {steps * BATCH:,} crops": again[2],
        "MB of pixels": images * side * side * 3 / 1e6,
    }


def _start(folder: Path, side: int, steps: int) -> tuple[float, float, float]:
    def own_memory() -> float:  # mapped files belong to the page cache, which the system can take back
        memory = psutil.Process().memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    terminal.mute()
    before, started = own_memory(), time.perf_counter()
    data = open_data([str(folder)], patch_size=side, validation_images=8, white_level=None)
    batches = iter(data.loader(0, range(steps), BATCH, range(BATCH), 0, False))
    next(batches)
    seconds, first = time.perf_counter() - started, own_memory()
    for _ in batches:
        pass
    return seconds, first - before, own_memory() - before


def run(images: int = 100_000) -> dict[str, float]:
    return crop_rate() | large_folder(images)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000, help="the size of the large folder")
    for name, value in run(parser.parse_args().images).items():
        print(f"{name:<34}{value:>12,.1f}")
