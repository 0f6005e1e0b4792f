"""Running the command line as users do, in a process of its own."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def fire_train(*words: object) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "fire_train", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9)


def imported_denoiser(weights: str | Path, bundle: Path) -> Path:
    if not bundle.exists():
        fire_train("import", weights, "degradation=noise", "degradation.sigma=0.05", f"out={bundle}")
    return bundle


def last_row(path: Path) -> dict[str, str]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))[-1]
