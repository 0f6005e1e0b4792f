"""Training, `tune` and `restore` beside one busy process, against the same commands alone.

python -m benchmarks.neighbours
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.commands import fire_train
from benchmarks.photos import photos


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def commands(folder: Path) -> dict[str, tuple[list[object], str]]:
    """Each one's words, and the end of its output's name."""
    images, short = photos(folder / "photos", 1, 750, 1001), ["validate=false", "accelerator=cpu"]
    return {
        "the Gaussian demo, 40 steps": (["recipe=restormer_gauss", "preset=demo", "steps=40", *short], ""),
        "`unet_general`, 60 steps": (["recipe=unet_general", "steps=60", *short], ""),
        "`tune`, 4 trials and 16 steps": (["tune", f"images={images}", "problem=blur", "trials=4"], ".safetensors"),
        "`restore`, 1001 x 750 pixels": (["restore", images, "problem=gaussian_blur", "problem.sigma=0.8"], ""),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fire_train("recipe=unet_general", "steps=1", "validate=false", f"out={folder}/cache", quiet=True)
        print("| command | alone | beside a busy process | ratio |\n|---|--:|--:|--:|")
        for number, (name, (words, end)) in enumerate(commands(Path(folder)).items()):
            alone = fire_train(*words, f"out={folder}/alone{number}{end}", quiet=True).seconds
            with busy_process():
                beside = fire_train(*words, f"out={folder}/beside{number}{end}", quiet=True).seconds
            print(f"| {name} | {alone:.1f} s | {beside:.1f} s | {beside / alone:.2f} |", flush=True)


if __name__ == "__main__":
    main()
