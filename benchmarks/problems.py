"""Every problem with every solver that needs no other prior, on a small and a large image that nothing was tuned on.

python -m benchmarks.problems [PROBLEM ...]

A cell is the time of solving, in seconds, as `results.csv` has it. The last two columns are whole calls, with the
scoring and the report: of the command, which starts Python, and of `fire_train.evaluate` in a running process.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import fire_train
from benchmarks import commands
from benchmarks.photos import photos

SIZES = ((67, 93), (603, 811))
SOLVERS = ("fire", "dpir", "wiener", "tv", "richardson_lucy")
PROBLEMS: dict[str, dict[str, Any]] = {
    "blur": {"name": "blur"},
    "blur with photon noise": {"name": "blur", "photons": 200},
    **{name: {"name": name} for name in ("sr3", "denoise", "inpainting", "demosaic", "mri", "ct")},
}


def row(label: str, images: Path, out: Path) -> list[str]:
    problem = PROBLEMS[label]
    solvers = [name for name in SOLVERS if (problem["name"], name) != ("mri", "richardson_lucy")]
    words = [f"problem.{key}={value}" for key, value in problem.items()]
    command = commands.fire_train(
        "eval", f"images={images}", *words, f"solver=[{','.join(solvers)}]", f"out={out / 'command'}", quiet=True
    )
    started = time.perf_counter()
    rows = fire_train.evaluate(images=images, problem=problem, solver=solvers, out=out / "python")
    python, cells = time.perf_counter() - started, [f"{each.seconds:.2f}" for each in rows]
    return [*cells, *[""] * (len(SOLVERS) - len(solvers)), f"{command.seconds:.1f}", f"{python:.1f}"]


def main(*labels: str) -> None:
    lines = [["problem", "pixels", *SOLVERS, "command", "Python"], ["---", "---", *["--:"] * (len(SOLVERS) + 2)]]
    with tempfile.TemporaryDirectory() as folder:
        for height, width in SIZES:
            images = photos(Path(folder, f"photos{width}"), 1, height, width)
            for label in labels or PROBLEMS:
                lines.append([label, f"{width} x {height}", *row(label, images, Path(folder, f"{label}{width}"))])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
