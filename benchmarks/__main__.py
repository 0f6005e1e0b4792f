"""fire-train beside the stock networks, from one run: `python -m benchmarks`.

Each contender runs alone in a new process, so that its start-up, compilation and peak memory are its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.stock import flops
from benchmarks.works import Work, prepare_inputs, works_for
from fire_train.reports.tables import Table, as_markdown
from fire_train.runtime.devices import device_type, uses_bf16

SWITCHES = "bf16,bf16+last,bf16+compile,bf16+last+compile"
OUT_OF_TIME = "out of time"
COLUMNS = ["contender", "ms", "ours is faster by", "peak GB", "first step done (s)", "of matmul rate"]


def matmul_rate(device: torch.device) -> float:
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(torch.bfloat16 if uses_bf16("auto", device) else torch.float32)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def measure(work: Work, contender: str, folder: Path, timeout: float | None = None) -> dict[str, Any]:
    """What the contender reports, or its `error`."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.contender",
        json.dumps(asdict(work)),
        contender,
        str(folder),
        str(time.time()),
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"error": OUT_OF_TIME}
    if done.returncode:
        print(f"{work.name}, {contender} failed:\n{done.stderr[-600:]}", file=sys.stderr)
        return {"error": done.stderr[-2000:]}
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"{work.name}, {contender}: {median(result['seconds']) * 1000:.1f} ms", file=sys.stderr, flush=True)
    return result


def table(work: Work, results: dict[str, Any], rate: float) -> Table:
    seconds = {name: median(result["seconds"]) for name, result in results.items() if "error" not in result}
    best = min(
        (name for name in seconds if name not in ("ours", "stock", "deepinv.Trainer")),
        key=seconds.__getitem__,
        default="",
    )
    floor = flops(work) / rate
    rows = [
        [
            f"best stock: {name}" if name == best else name,
            f"{taken * 1000:,.1f}",
            f"{taken / seconds['ours']:.2f}x" if "ours" in seconds and name != "ours" else "",
            f"{results[name]['peak'] / 1e9:.1f}",
            f"{results[name]['first']:.0f}",
            f"{floor / taken:.0%}",
        ]
        for name, taken in seconds.items()
    ]
    rows += [
        [name, OUT_OF_TIME if results[name]["error"] == OUT_OF_TIME else "failed", "", "", "", ""]
        for name in results
        if name not in seconds
    ]
    return Table(
        [("", heading) for heading in COLUMNS], rows, f"{work.title}. At the matmul rate: {floor * 1000:,.1f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--works", default="restormer,lama,fire")
    parser.add_argument("--contenders", default=f"ours,stock,deepinv.Trainer,{SWITCHES}", help="default: %(default)s")
    parser.add_argument("--batch", type=int, help="instead of the device's usual one")
    parser.add_argument("--size", type=int, help="of a patch or image, instead of the device's usual one")
    parser.add_argument("--images", type=Path, help="for FiRe, such as Set3C; default: crops of the shipped photos")
    options = parser.parse_args()
    device = torch.device(device_type(options.device))
    rate = matmul_rate(device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{os.cpu_count()} CPU cores"
    print(f"{name}, torch {torch.__version__}, matmul rate {rate / 1e12:.2f} TFLOP/s\n", flush=True)
    for key in options.works.split(","):
        work = works_for(device)[key]
        work = replace(work, batch=options.batch or work.batch, size=options.size or work.size)
        contenders = [
            each for each in options.contenders.split(",") if work.name != "fire" or each != "deepinv.Trainer"
        ]
        with tempfile.TemporaryDirectory() as folder:
            prepare_inputs(work, Path(folder), options.images)
            print(
                as_markdown(table(work, {each: measure(work, each, Path(folder)) for each in contenders}, rate)),
                flush=True,
            )


if __name__ == "__main__":
    main()
