"""Every problem, solver and grid with the shipped prior, on a small and a large image that nothing was tuned on.

python -m benchmarks.problems [ROW ...]

A solver's figure is its time of solving, in seconds, as `results.csv` has it. The last two columns are whole calls,
with the scoring and the report: of the command, which starts Python, and of `fire_train.evaluate` in a running process.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import fire_train
from benchmarks import commands
from benchmarks.photos import photos
from fire_train.config.operators import CameraShakeOptions
from fire_train.degradations import build_degradation

SIZES = ((67, 93), (603, 811))
SOLVERS = ["fire", "dpir", "wiener", "tv", "richardson_lucy"]
KERNELS = 3


def rows(kernels: Path) -> dict[str, tuple[dict[str, Any], list[str]]]:
    """Each one's keys under `problem`, and its solvers."""
    return {
        "blur": ({"name": "blur"}, [*SOLVERS, "pnp", "direct", "diffpir"]),
        "blur with photon noise": ({"name": "blur", "photons": 200}, SOLVERS),
        **{name: ({"name": name}, SOLVERS) for name in ("sr3", "denoise", "inpainting", "demosaic", "ct")},
        "mri": ({"name": "mri"}, SOLVERS[:-1]),
        "blur by ShaRP and DRP": ({"name": "blur"}, ["sharp", "drp"]),
        "a grid of blurs": ({"name": "blur", "kernel": kernels, "noise": [0.01, 0.05]}, ["fire", "wiener", "tv"]),
        "a grid of enlargements": ({"name": "sr2", "kernel": kernels, "noise": [0, 0.01]}, ["fire"]),
    }


def timed(problem: dict[str, Any], solvers: list[str], images: Path, out: Path) -> list[str]:
    words = [f"problem.{key}={value}" for key, value in problem.items()]
    command = commands.fire_train(
        "eval", f"images={images}", *words, f"solver=[{','.join(solvers)}]", f"out={out / 'command'}", quiet=True
    )
    started, seconds = time.perf_counter(), Counter[str]()
    for row in fire_train.evaluate(images=images, problem=problem, solver=solvers, out=out / "python"):
        seconds[row.method] += row.seconds
    python, solving = time.perf_counter() - started, (f"{name} {each:.2f}" for name, each in seconds.items())
    return [", ".join(solving), f"{command.seconds:.1f}", f"{python:.1f}"]


def main(*labels: str) -> None:
    lines = [["problem", "pixels", "solving", "command", "Python"], ["---", "---", "---", "--:", "--:"]]
    with tempfile.TemporaryDirectory() as folder:
        shake, kernels = build_degradation(CameraShakeOptions()), Path(folder, "kernels.npy")
        np.save(kernels, shake.normalised_kernels(fire_train.Rng.of(0, range(KERNELS))))  # type: ignore[attr-defined]
        for height, width in SIZES:
            images = photos(Path(folder, f"photos{width}"), 1, height, width)
            for label in labels or rows(kernels):
                figures = timed(*rows(kernels)[label], images, Path(folder, f"{label}{width}"))
                lines.append([label, f"{width} x {height}", *figures])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
