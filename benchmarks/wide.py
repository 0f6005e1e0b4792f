"""Every command and the Python API, on small and large inputs that nothing was tuned on.

python -m benchmarks.wide DEMO_BUNDLE [SECTION ...]
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.commands import column, fire_train
from benchmarks.photos import photos
from benchmarks.stock import stock_network
from fire_train import Rng, fire_hqs, load_bundle
from fire_train.config.operators import NoiseOptions
from fire_train.config.overrides import narrow
from fire_train.config.recipes import train_config
from fire_train.data import open_data
from fire_train.degradations import build_degradation
from fire_train.registry import DEGRADATIONS
from fire_train.runtime.process import prepare_process

Lines = Iterator[tuple[str, str]]


def command(*words: object, fails: bool = False) -> str:
    """The wall time and peak memory of one command."""
    return "{:.2f} s, {:.1f} GB".format(*fire_train(*words, quiet=True, fails=fails))


def milliseconds(call: Callable[..., Any], *arguments: Any) -> float:
    times = []
    for _ in range(6):
        started = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - started)
    return 1000 * median(times[1:])


def answers(bundle: str, folder: Path) -> Lines:
    yield "--help", command("train", "--help")
    yield "recipes", command("recipes")
    yield "inspect", command("inspect", bundle)
    yield "a mistyped key", command("recipe=restormer_gauss", "stps=1", fails=True)


def degradations(bundle: str, folder: Path) -> Lines:
    needed = {
        "kernels": {"values": np.ones((8, 27, 27)).tolist()},
        "mixture": {"of": ["gaussian_blur", "diffraction_blur"]},
    }
    for name in DEGRADATIONS.options:
        degrade = build_degradation(narrow(NoiseOptions(), {"name": name, **needed.get(name, {})}))
        sizes = ((1, 97), (8, 256), (64, 128))
        draws = ((torch.rand(n, 3, side, side), Rng.of(0, range(n))) for n, side in sizes)
        times = [milliseconds(degrade, degrade.subject(x, rng), rng) for x, rng in draws]
        yield f"{name}, at 1 x 97, 8 x 256 and 64 x 128 pixels", ", ".join(f"{each:.1f}" for each in times) + " ms"
    for recipe in ("restormer_gauss", "restormer_motion", "lama_random"):
        config = train_config({"recipe": recipe})
        data, count = (
            open_data(["demo"], patch_size=config.patch_size, validation_images=0, white_level=None),
            config.batch_size,
        )
        batches, degrade = (
            iter(data.loader(0, range(9), count, range(count), 0, False)),
            build_degradation(config.degradation),
        )
        taken = milliseconds(
            lambda d, b, f, n: d(f(next(b)), Rng.of(0, range(n))), degrade, batches, data.to_float, count
        )
        yield f"loading and degrading a batch of {recipe}", f"{taken:.1f} ms"


def training(bundle: str, folder: Path) -> Lines:
    for recipe, batch, patch in (
        ("restormer_gauss", 1, 97),
        ("restormer_gauss", 64, 33),
        ("lama_random", 1, 97),
        ("lama_random", 64, 61),
    ):
        out = folder / f"{recipe}{batch}"
        whole = command(
            f"recipe={recipe}",
            "init=scratch" if "gauss" in recipe else f"init={weights('lama', folder)}",
            "data=demo",
            f"batch_size={batch}",
            f"patch_size={patch}",
            "steps=4",
            "validate=false",
            f"out={out}",
        )
        step = batch / median(column(out / "metrics.csv", "images_per_second")[1:])
        yield f"full-size {recipe}, 4 steps of {batch} x {patch} pixels", f"{whole}; {step:.2f} s a step"


def weights(name: str, folder: Path) -> Path:
    from deepinv import models

    makers: dict[str, Callable[[], Any]] = {
        "drunet": lambda: models.DRUNet(pretrained=None),
        "scunet": lambda: models.SCUNet(pretrained=None),
        "swinir": lambda: models.SwinIR(img_size=64, upscale=2, upsampler="pixelshuffle", pretrained=None),
        "lama": lambda: stock_network("lama").model,
    }
    torch.save(makers[name]().state_dict(), folder / f"{name}.pth")
    return folder / f"{name}.pth"


def imported(bundle: str, folder: Path) -> Lines:
    images = photos(folder / "odd", 1, 201, 135)
    for name, recipe in {
        "drunet": "drunet",
        "scunet": "scunet_jpeg",
        "swinir": "swinir_x2",
        "lama": "lama_brush",
    }.items():
        made, out = folder / f"{name}.safetensors", folder / f"{name}-eval"
        importing = command("import", weights(name, folder), f"recipe={recipe}", f"out={made}")
        command("eval", f"prior={made}", f"images={images}", "problem=sr4", "solver.iterations=3", f"out={out}")
        yield (
            f"full-size {name}: import; a FiRe iteration on 201 x 135",
            f"{importing}; {column(out / 'results.csv', 'seconds')[0] / 3:.2f} s",
        )
    yield "export of LaMa", command("export", made, f"out={folder / 'back.pth'}")


def evaluation(bundle: str, folder: Path) -> Lines:
    for count, height, width, iterations in ((3, 64, 64, 20), (1000, 64, 64, 2), (1, 3000, 4000, 2)):
        images, out = photos(folder / f"in{count}", count, height, width), folder / f"out{count}"
        words = [
            "eval",
            f"prior={bundle}",
            f"images={images}",
            "problem=motion_blur",
            f"solver.iterations={iterations}",
            f"out={out}",
        ]
        whole = command(*words)
        solving = sum(column(out / "results.csv", "seconds"))
        yield (
            f"eval of the demo, {count:,} of {width} x {height}, {iterations} iterations",
            f"{whole}; {solving:.1f} s of it solving",
        )
    yield "pack, 1,000 images", command("pack", folder / "in1000", f"out={folder / 'shards'}")


def restoring(bundle: str, folder: Path) -> Lines:
    problem = [f"prior={bundle}", "problem=gaussian_blur", "problem.sigma=1.5"]
    for count, height, width in ((1, 61, 67), (100, 61, 67), (1, 750, 1001)):
        images = photos(folder / f"{count}-{width}", count, height, width)
        yield f"restore with the demo, {count} of {width} x {height}", command("restore", images, *problem)


def api(bundle: str, folder: Path) -> Lines:
    yield "load_bundle of the demo", f"{milliseconds(load_bundle, bundle):.0f} ms"
    prior = load_bundle(bundle, precision="auto")
    for side in (64, 501):
        problem = prior.degradation(torch.rand(1, 3, side, side))
        taken = milliseconds(lambda p: list(fire_hqs(p, [prior], lam=20, gammas=[1], iterations=1)), problem)
        yield f"an iteration of fire_hqs with the demo, {side} pixels", f"{taken:.0f} ms"


def main(bundle: str, *names: str) -> None:
    prepare_process()
    for section in (answers, degradations, training, imported, evaluation, restoring, api):
        with tempfile.TemporaryDirectory() as folder:
            for work, result in section(bundle, Path(folder)) if not names or section.__name__ in names else ():
                print(f"| {work} | {result} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
