"""Running the command line as users do, in a process of its own."""

import csv
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def fire_train(*words: object, quiet: bool = False, fails: bool = False) -> Cost:
    """The peak is read from /proc, since a child's `ru_maxrss` starts at its parent's."""
    started, peak, output = time.perf_counter(), 0, subprocess.DEVNULL if quiet else None
    process = subprocess.Popen([sys.executable, "-m", "fire_train", *map(str, words)], stdout=output, stderr=output)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) if "VmHWM" in status else peak
        time.sleep(0.01)
    if bool(process.returncode) != fails:
        sys.exit(f"Exit status {process.returncode}: {words}")
    return Cost(time.perf_counter() - started, peak * 1024 / 1e9)


def imported_denoiser(weights: str | Path, bundle: Path) -> Path:
    if not bundle.exists():
        fire_train("import", weights, "degradation=noise", "degradation.sigma=0.05", f"out={bundle}")
    return bundle


def column(path: Path, name: str) -> list[float]:
    return [float(row[name]) for row in csv.DictReader(path.read_text().splitlines()) if row[name]]
