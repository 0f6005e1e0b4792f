"""First contact with other machines than a Linux one with no GPU, as far as it can be staged on one."""

import os
import platform
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import TINY_UNET, refusal

from benchmarks.gpu import faults_of
from benchmarks.works import works_for
from fire_train import FireTrainError
from fire_train.config.machine import MachineOptions
from fire_train.runtime.cluster import join_cluster
from fire_train.runtime.devices import uses_bf16
from fire_train.runtime.fast_paths import ALL

AUTO = MachineOptions.check({})


@pytest.fixture
def card(monkeypatch):
    """A T4, of which only the answers to questions are there."""
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 5), "get_device_name": "T4"}
    for name, answer in {**answers, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
    monkeypatch.setattr(torch, "ones", mock.Mock())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def test_a_card_that_torch_has_no_code_for_is_refused_with_the_wheels_that_have(card, capsys):
    torch.ones.side_effect = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    message = refusal(capsys, "recipe=restormer_gauss")
    assert "no kernel image" in message and "cu126" in message


def test_a_driver_that_is_too_old_is_named(card, capsys):
    torch.cuda.is_available.return_value = False
    assert join_cluster(AUTO).device.type == "cpu"
    assert "cu126" in capsys.readouterr().err


def test_fp32_means_fp32_and_bf16_needs_a_card_that_has_it(card):
    device = join_cluster(AUTO).device
    assert (device.type, torch.backends.cudnn.allow_tf32, uses_bf16("auto", device)) == ("cuda", False, False)
    with pytest.raises(FireTrainError, match="T4 has no bf16"):
        uses_bf16("bf16", device)


def test_an_apple_gpu_is_taken_when_asked_for(monkeypatch):
    options = MachineOptions.check({"accelerator": "mps"})
    monkeypatch.setattr(torch.backends.mps, "is_available", mock.Mock(side_effect=[True, False]))
    assert join_cluster(options).device.type == "mps"
    with pytest.raises(FireTrainError, match="no Apple GPU"):
        join_cluster(options)


def test_the_shell_of_an_interactive_srun_is_one_task(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    with mock.patch.dict(os.environ, SLURM_STEP_NUM_TASKS="2", SLURM_PTY_PORT="1", SLURM_PROCID="0"):
        assert join_cluster(MachineOptions.check({"accelerator": "cpu"})).size == 1


def test_make_gpu_fails_if_a_fast_path_falls_back_or_is_never_used():
    work = works_for(torch.device("cuda"))["lama"]
    assert faults_of(work, {"passed": ALL, "failed": {}}) == []
    (fault,) = faults_of(work, {"passed": ALL, "failed": {ALL[1]: "planted"}})
    assert "CUDA graphs: planted" in fault
    assert len(faults_of(work, {"passed": [], "failed": {}})) == 3


WITHOUT_UNIX = """
import os, signal, sys, types, psutil
from pytorch_lightning.trainer.connectors import signal_connector

signal_connector.signal = types.SimpleNamespace(**vars(signal))  # Lightning has a branch of its own for Windows
del signal.SIGUSR1
for module, names in {os: ["sched_getaffinity"], psutil: ["RLIMIT_AS", "RLIMIT_DATA"]}.items():
    for name in names:
        vars(module).pop(name, None)
sys.modules["resource"] = None
from fire_train.cli import main

photos, *training = sys.argv[1:]
solving = ["prior=run/prior.safetensors", "problem=gaussian_blur", "problem.sigma=1", "solver.iterations=1"]
assert main([*training, f"data={photos}", "steps=1", "validate=false", "out=run"]) == 0
assert main(["eval", f"images={photos}/0.png", *solving]) == 0
assert main(["restore", f"{photos}/0.png", "out=restored.png", *solving]) == 0
"""


def test_training_eval_and_restore_need_nothing_that_windows_lacks(photos, tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_UNIX, photos, *TINY_UNET], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert (tmp_path / "restored.png").exists()


ALLOCATING = """
import resource, torch
from fire_train.cli import main
from fire_train.config.machine import MachineOptions
from fire_train.runtime.cluster import join_cluster

for start in (lambda: join_cluster(MachineOptions.check({"accelerator": "cpu"})), lambda: main(["--version"])):
    start()
    for _ in range(20):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(1 << 24)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_only_the_command_line_keeps_freed_pages():
    output = subprocess.run([sys.executable, "-c", ALLOCATING], capture_output=True, check=True).stdout.splitlines()
    assert int(output[0]) >= 30 > int(output[-1])
