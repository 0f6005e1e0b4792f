import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_ignore_signals_and_end_with_the_iterator(photos, opened):
    others = set(multiprocessing.active_children())
    batches = iter(opened(photos).loader(0, range(1000), 8, range(8), 2, False))
    next(batches), next(batches)
    workers = set(multiprocessing.active_children()) - others
    for worker in workers:
        os.kill(worker.pid, signal.SIGINT)
        os.kill(worker.pid, signal.SIGTERM)
    for _ in range(30):
        next(batches)
    batches.close()
    assert [worker.exitcode for worker in workers] == [0, 0]


PARENT = """
import multiprocessing, os, sys, time
from fire_train.data import open_data
from fire_train.data.loading import Cropping
multiprocessing.set_start_method(sys.argv[2])
data = open_data(sys.argv[1:2], patch_size=8, validation_images=0, white_level=None)
if sys.argv[2] == "fork":  # a worker stuck in a read no longer hears torch
    data.batches = lambda *_, real=data.batches(0, Cropping(8)): lambda s: real(s) if s.start == 0 else time.sleep(1000)
batches = iter(data.loader(0, range(1000), 8, range(8), 1, False))
next(batches)
print(multiprocessing.active_children()[0].pid, flush=True)
if sys.argv[3] == "killed":
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("start", "ending"), [("fork", "killed"), ("fork", "exits"), ("forkserver", "exits")])
def test_workers_neither_outlive_nor_hang_their_parent(photos, start, ending):
    command = [sys.executable, "-c", PARENT, photos, start, ending]
    parent = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert parent.returncode == (-9 if ending == "killed" else 0)
    assert "Traceback" not in parent.stderr
    deadline = time.monotonic() + 10
    while running(int(parent.stdout)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


SCRIPT = """
import sys, fire_train
print("started", flush=True)
tiny = {"steps": 2, "patch_size": 16, "data": sys.argv[1], "validate": False, "accelerator": "cpu"}
fire_train.train("unet_general", **tiny, workers=1, out=sys.argv[2])
"""


def test_a_script_with_no_main_guard_runs_once(photos, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, photos, tmp_path / "run"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("started")) == (0, 1), done.stderr
