"""A kill or a full disk at a random moment, and then the same command again, must give what an unbroken run gives.

FIRE_TRAIN_TEST_KILLS sets the number of moments for each command and each kind of fault.
"""

import contextlib
import csv
import io
import json
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading

import pytest
import torch
from support import photo_folder, run, tiny_bundle

from fire_train.cli import main
from fire_train.images.files import read_image

MOMENTS = int(os.environ.get("FIRE_TRAIN_TEST_KILLS", 2))
SOLVING = ["prior=../prior.safetensors", "problem=gaussian_blur", "problem.sigma=1", "accelerator=cpu"]
COMMANDS = {
    "pack": ["pack", "../photos", "out=shards", "shard_size_mb=0.01"],
    "tune": [
        "tune",
        "images=../photos",
        *SOLVING,
        "trials=3",
        "steps=1",
        "solver.iterations=2",
        "crops=1",
        "crop_size=16",
        "out=tuned.safetensors",
    ],
    "eval": ["eval", "images=../photos", *SOLVING, "solver.iterations=2", "out=scores"],
    "restore": ["restore", "../photos", *SOLVING, "solver.iterations=2", "out=restored"],
}
TIMED = (".html", ".md", ".tex", ".pdf")  # they show the seconds too, or the rounding of the scores


def kill(draw):
    """Up to 2 ms later, which may be in the middle of a write."""
    threading.Timer(draw.uniform(0, 0.002), os.kill, [os.getpid(), signal.SIGKILL]).start()


def fill_the_disk(draw):
    """From now on no file can grow past a few bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (draw.choice([0, 40, 600]),) * 2)


def forked(words, fault=None, moment=None):
    """Runs the command, with `fault` at that change to the file system. Gives its exit code, messages and changes.

    A fork spends no time on imports, where a fault would show nothing.
    """

    def child():
        changes, messages = [], io.StringIO()

        def watch(event, details):
            if event in ("os.rename", "os.remove") or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
                changes.append(event)
                if len(changes) == moment:
                    fault(random.Random(moment))

        torch.set_num_threads(1)
        sys.addaudithook(watch)
        with contextlib.redirect_stdout(messages), contextlib.redirect_stderr(messages):
            results.put((main(words), messages.getvalue()[-2000:], len(changes)))

    context = multiprocessing.get_context("fork")
    results, process = context.SimpleQueue(), context.Process(target=child)
    process.start()
    process.join(240)
    process.kill()
    return (process.exitcode, "", 0) if results.empty() else results.get()


def contents(folder, number=lambda value: value):
    """Without the times. `number` is applied to each score, and to each picture's pixels."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key != "seconds"}
        if isinstance(value, list):
            return list(map(plain, value))
        with contextlib.suppress(TypeError, ValueError):
            return "nan" if math.isnan(float(value)) else number(float(value))
        return value

    def read(path):
        if path.suffix == ".csv":
            return plain(list(csv.DictReader(path.read_text().splitlines())))
        if path.suffix == ".json":
            return plain(json.loads(path.read_text()))
        if path.suffix == ".png":
            return number(read_image(path).ravel().tolist())
        return path.suffix in TIMED or path.read_bytes()

    return {path.relative_to(folder): read(path) for path in folder.rglob("[!.]*") if path.is_file()}


def to_rounding(value):
    """`eval` solves the images that are left in another batch, which adds up in another order."""
    return pytest.approx(value, abs=1.01 / 255 if isinstance(value, list) else 2e-4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("verb", COMMANDS)
def test_kills_and_full_disks_lose_and_change_nothing(verb, tmp_path, monkeypatch):
    def start_afresh():
        shutil.rmtree(tmp_path / "work", ignore_errors=True)
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")

    photo_folder(tmp_path / "photos", 5)
    tiny_bundle(tmp_path / "prior.safetensors")
    words, draw, struck = COMMANDS[verb], random.Random(verb), 0
    start_afresh()
    run(*words)  # for its imports
    start_afresh()
    code, messages, changes = forked(words)
    assert code == 0, messages
    expected = contents(tmp_path, to_rounding) if verb == "eval" else contents(tmp_path)
    for fault, codes in ((kill, (0, -signal.SIGKILL)), (fill_the_disk, (0, 1))):
        for moment in draw.sample(range(1, changes), min(MOMENTS, changes - 1)):
            start_afresh()
            code, messages, _ = forked(words, fault, moment)
            assert code in codes and (code != 1 or "Cannot write" in messages), (fault.__name__, moment, messages)
            struck += code != 0
            code, messages, _ = forked(words)
            assert code == 0, (fault.__name__, moment, messages)
            assert contents(tmp_path) == expected, (fault.__name__, moment)
    assert struck >= MOMENTS
