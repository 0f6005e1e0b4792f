"""One contender on one work. It prints its times as JSON."""

import csv
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from benchmarks.works import Work
from fire_train.cli import main as fire_train
from fire_train.runtime import fast_paths

OUR_WARM_UP = {"cpu": 2, "cuda": 8}  # on a GPU, compilation and graph recording are spread over the first steps


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def our_training(work: Work, folder: Path) -> tuple[float, list[float]]:
    """The paper's recipe through the command line, with no flag for speed, stopped by SIGTERM after a few steps."""
    record, warm_up, first = folder / work.recipe / "metrics.csv", OUR_WARM_UP[work.device], []

    def watch() -> None:
        while (done := len(_rows(record))) < warm_up + work.steps:
            first.extend([time.time()] * bool(done))
            time.sleep(0.2)
        first.append(time.time())
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    sizes = [f"batch_size={work.batch}", f"patch_size={work.size}", f"accelerator={work.device}"]
    start = [f"recipe={work.recipe}", f"init={folder / 'weights.pth'}", "data=demo"]
    if fire_train([*start, *sizes, f"out={record.parent}"]) != 128 + signal.SIGTERM:
        sys.exit("The run ended by itself.")
    rows = _rows(record)[warm_up:]
    assert rows[-1]["skipped"] == "0"
    seconds = [work.batch / float(row["images_per_second"]) for row in rows]
    return first[0], [sum(seconds) / len(seconds)] if work.device == "cuda" else seconds


def our_fire(work: Work, folder: Path) -> tuple[float, list[float]]:
    """`fire-train eval` with two seeds. The first warms up, and the second is timed."""
    bundle, out = folder / "prior.safetensors", folder / "eval"
    narrowed = ["degradation=gaussian_blur", "degradation.sigma=[0.01,3]", "degradation.noise=0.005"]
    fire_train(["import", str(folder / "weights.pth"), *narrowed, f"out={bundle}"])
    solver = ["problem=gaussian_blur", "solver.lam=20", f"solver.iterations={work.steps}", f"accelerator={work.device}"]
    fire_train(["eval", f"prior={bundle}", f"images={folder / 'images'}", *solver, "seed=[0,1]", f"out={out}"])
    rows = _rows(out / "results.csv")
    timed = sum(float(row["seconds"]) for row in rows if row["seed"] == "1")
    warm = sorted(path.stat().st_mtime for path in (out / "rows").glob("*.json"))[work.batch - 1]
    return warm - timed * (1 - 1 / work.steps), [timed / work.steps]


def main(work: Work, contender: str, folder: Path, launched: float) -> None:
    if contender == "ours":
        first, seconds = (our_fire if work.name == "fire" else our_training)(work, folder)
    else:
        from benchmarks import stock

        if contender == "deepinv.Trainer":
            first, seconds = stock.deepinv_trainer(work, folder)
        else:
            first, seconds = (stock.fire if work.name == "fire" else stock.training)(work, contender, folder)
    resident = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = torch.cuda.max_memory_allocated() if work.device == "cuda" else resident * 1024
    paths = {"passed": sorted(fast_paths.passed), "failed": fast_paths.failed}
    print("\n" + json.dumps({"seconds": seconds, "first": first - launched, "peak": peak, **paths}))


if __name__ == "__main__":
    main(Work(**json.loads(sys.argv[1])), sys.argv[2], Path(sys.argv[3]), float(sys.argv[4]))
