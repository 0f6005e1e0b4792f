"""`make gpu`: everything that only a GPU can show, written into one small file that can be sent to us.

The most telling parts come first, and whatever the time does not reach is listed as out of time.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.__main__ import OUT_OF_TIME, matmul_rate, measure, table
from benchmarks.works import Work, prepare_inputs, works_for
from fire_train import FireTrainError, __version__
from fire_train.config.recipes import train_config
from fire_train.reports.tables import Table, as_markdown
from fire_train.runtime.devices import device_type, start_gpu
from fire_train.runtime.fast_paths import ALL, COMPILED, GRAPHS, KERNELS
from fire_train.runtime.files import write_text

ROOT = Path(__file__).parents[1]
RIVALS = ("stock", "bf16+last+compile", "bf16+last", "bf16+compile", "bf16")
# The paper's Restormer batch keeps a GPU busy, and may leave no room for a graph.
EXPECTED = {"restormer": {KERNELS, COMPILED}, "lama": set(ALL), "fire": {KERNELS, GRAPHS}}


def faults_of(work: Work, result: dict[str, Any]) -> list[str]:
    """Why our run of `work` does not pass: it failed, or a fast path fell back or was never reached."""
    name = work.recipe or work.name
    if "error" in result:
        return [f"{name}: {result['error']}"]
    unused = EXPECTED[work.name] - {*result["passed"], *result["failed"]} if work.device == "cuda" else set()
    reasons = result["failed"] | dict.fromkeys(sorted(unused), "they were never used")
    return [f"{name} ran without {path}: {reason}" for path, reason in reasons.items()]


def recipes_table(ours: dict[Work, dict[str, Any]]) -> Table:
    rows = []
    for work, result in ours.items():
        if work.recipe and "error" not in result:
            step, steps = median(result["seconds"]), train_config({"recipe": work.recipe}).steps
            figures = [f"{step * 1000:,.1f}", f"{step * steps / 3600:,.1f}", f"{result['peak'] / 1e9:.1f}"]
            rows.append([work.recipe, f"{work.batch} x {work.size}", *figures, ", ".join(result["passed"])])
    headings = ["recipe", "batch", "ms a step", "hours in all", "peak GB", "fast paths"]
    return Table([("", heading) for heading in headings], rows, "The recipes, from random full-size weights.")


def cuda_tests(timeout: float) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "--tb=line", "-rfE", "--disable-warnings"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False, timeout=timeout)
    except subprocess.TimeoutExpired:
        return False, OUT_OF_TIME
    return done.returncode == 0, done.stdout[-6000:].strip()


def machine(device: torch.device) -> str:
    software = f"fire-train {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    if device.type != "cuda":
        return f"A rehearsal on a CPU. {software}, {platform.system()}."
    card = torch.cuda.get_device_properties(device)
    hardware = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB"
    return f"{hardware}. {software}, CUDA {torch.version.cuda}, {platform.system()}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5, help="after which nothing more is run: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny batches and no tests")
    options, started = parser.parse_args(), time.monotonic()
    device = torch.device("cpu") if options.rehearse else torch.device(device_type("cuda"), 0)
    if not options.rehearse:
        start_gpu(device)

    def left() -> float:
        return 60 * options.minutes - (time.monotonic() - started)

    def timed(work: Work, contender: str) -> dict[str, Any]:
        return measure(work, contender, Path(scratch, work.name), left()) if left() > 0 else {"error": OUT_OF_TIME}

    works = [replace(w, batch=1, size=32, steps=2) if options.rehearse else w for w in works_for(device).values()]
    rate = matmul_rate(device)
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        for work in works:
            Path(scratch, work.name).mkdir()
            prepare_inputs(work, Path(scratch, work.name), None)
        ours = {work: timed(work, "ours") for work in [*works, replace(works[0], recipe="restormer_motion")]}
        passed, tests = (True, "Not run.") if options.rehearse else cuda_tests(max(left(), 1))
        results = {work: {"ours": ours[work]} for work in works}
        for rival in RIVALS:
            for work in works:
                results[work][rival] = timed(work, rival)
    faults = [fault for work, result in ours.items() for fault in faults_of(work, result)]
    faults += [] if passed else ["The CUDA tests did not pass."]
    parts = [
        f"# {'Failed' if faults else 'Passed'}, in {(time.monotonic() - started) / 60:.1f} minutes",
        f"{machine(device)} The matmul rate is {rate / 1e12:.2f} TFLOP/s.",
        *(f"```\n{text}\n```" for text in (*faults, f"CUDA tests: {tests}")),
        as_markdown(recipes_table(ours)),
        *(as_markdown(table(work, results[work], rate)) for work in works),
    ]
    report = "\n\n".join(parts).replace(str(ROOT), ".").replace(str(Path.home()), "~")
    write_text(options.out, report)
    print(f"{report}\nThis is in {options.out}. Please send it to us, whether it passed or not.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    try:
        main()
    except FireTrainError as error:
        sys.exit(str(error))
