"""Kills, signals, full disks and several processes, on the real command."""

import os
import random
import resource
import signal
import socket
import sys
import time

import psutil
import pytest
from support import COMMAND, TINY, column, finish, refusal, run, same_weights, start, wait_for_step

from fire_train.config.manifest import read_manifest
from fire_train.training.module import PriorTraining

KILLS = int(os.environ.get("FIRE_TRAIN_TEST_KILLS", 2))
STEPS = 20 * (KILLS + 1)


@pytest.fixture
def words(photos, tmp_path):
    return [*TINY, f"data={photos}", f"out={tmp_path / 'run'}", "degradation=gaussian_blur"]


@pytest.mark.parametrize("devices", [1, 2])
def test_sigkill_at_random_moments_changes_no_bit(devices, words, tmp_path):
    words, out = (
        [*words, f"devices={devices}", f"steps={STEPS}", "checkpoint_every=3", "validation.every=25"],
        tmp_path / "run",
    )
    finish(start(*words, f"out={tmp_path / 'whole'}"))
    draw = random.Random(devices)
    for kill in range(KILLS):
        process = start(*words)
        wait_for_step(process, out, 20 * kill + draw.randint(8, 18))
        time.sleep(draw.uniform(0, 0.05))
        (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)  # the whole job, or its first process alone
        finish(process, -signal.SIGKILL)
    assert "Going on from step" in finish(start(*words))
    assert same_weights(out / "prior.safetensors", tmp_path / "whole/prior.safetensors")
    assert column(out / "metrics.csv", "step") == list(range(1, STEPS + 1))
    for name in ("loss", "val_psnr"):
        assert column(out / "metrics.csv", name) == column(tmp_path / "whole/metrics.csv", name)


def srun(*words):
    """Two tasks, as srun starts them on two nodes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    return [start(*words, env={**job, "SLURM_PROCID": n, "SLURM_NODEID": n, "SLURM_LOCALID": "0"}) for n in "01"]


def test_two_slurm_nodes_with_uneven_shares_give_the_losses_of_one_process(words, tmp_path):
    words = [*words, "steps=8", "batch_size=5", "precision=fp32"]
    run(*words, f"out={tmp_path / 'one'}")
    tasks = srun(*words, "micro_batch=2", "workers=1")
    assert "on 2 x cpu" in finish(tasks[0])
    assert finish(tasks[1]) == ""
    for name in ("loss", "val_psnr"):
        assert column(tmp_path / "run/metrics.csv", name) == pytest.approx(
            column(tmp_path / "one/metrics.csv", name), rel=1e-4
        )


@pytest.mark.parametrize(
    ("number", "send", "keys"), [(signal.SIGTERM, os.kill, ["devices=2"]), (signal.SIGINT, os.killpg, ["workers=1"])]
)
def test_a_signal_saves_and_exits_non_zero_and_a_second_job_is_refused(number, send, keys, words, tmp_path, capsys):
    out, process = tmp_path / "run", start(*words, *keys)
    wait_for_step(process, out, 3)
    assert "Another job is running" in refusal(capsys, *words)
    send(process.pid, number)
    output = finish(process, 128 + number)
    assert "run the same command" in output
    assert "Traceback" not in output
    assert read_manifest(out / "checkpoint.safetensors").provenance.steps == column(out / "metrics.csv", "step")[-1]


def test_the_death_of_one_rank_ends_them_all(words, tmp_path):
    process = start(*words, "devices=2")
    wait_for_step(process, tmp_path / "run", 3)
    (second,) = psutil.Process(process.pid).children()
    second.kill()
    assert "Traceback" not in finish(process, None)


AS_UNDER_NCCL = """
import atexit, os, pathlib, time
from fire_train import FireTrainError
from fire_train.training.module import PriorTraining

def step(*_):
    atexit.register(time.sleep, 1000)  # the exit handler waits for the other ranks
    if os.environ.get("LOCAL_RANK", "0") != "0" or os.environ.get("RANK", "0") != "0":
        pathlib.Path(__file__).with_suffix(".raised").touch()
        raise {}("planted")
    time.sleep(1000)  # and they wait for this one, without noticing that it has gone

PriorTraining.training_step = step
"""


@pytest.mark.parametrize(("launcher", "error"), [("devices=2", "FireTrainError"), ("srun", "ValueError")])
def test_a_rank_that_raises_ends_the_job_within_a_minute(launcher, error, words, tmp_path):
    (plugin := tmp_path / "fault.py").write_text(AS_UNDER_NCCL.format(error))
    words = ["--plugin", plugin, *words]
    processes = srun(*words) if launcher == "srun" else [start(*words, launcher)]
    assert "planted" in "".join(finish(process, None) for process in processes)
    assert time.time() - plugin.with_suffix(".raised").stat().st_mtime < 25  # before the deadline for cleaning up


def test_a_rank_saves_and_ends_when_a_signal_kills_torchrun(words, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", *COMMAND[1:]]
    out, agent = tmp_path / "run", start(*words, command=torchrun)
    wait_for_step(agent, out, 3)
    agent.send_signal(signal.SIGUSR1)
    assert "run the same command" in finish(agent, -signal.SIGUSR1)
    assert read_manifest(out / "checkpoint.safetensors").provenance.steps == column(out / "metrics.csv", "step")[-1]


@pytest.mark.parametrize(("every", "last", "kept"), [(2, 6, "step 4 is kept"), (1000, 15, "no checkpoint")])
def test_weights_that_are_finite_but_blown_up_end_the_run(every, last, kept, words, tmp_path, monkeypatch, capsys):
    def blow_up(module, *_):
        if module.step == 5:
            module.prior.restorer.network.output.weight.data.fill_(1e6)

    monkeypatch.setattr(PriorTraining, "on_train_batch_start", blow_up)
    message = refusal(capsys, *words, "steps=100", f"checkpoint_every={every}", "validate=false")
    assert "blown up" in message and kept in message
    assert column(tmp_path / "run/metrics.csv", "step")[-1] == last


def test_a_write_that_fails_leaves_the_last_checkpoint(words, tmp_path):
    words, checkpoint = [*words, "validate=false"], tmp_path / "run/checkpoint.safetensors"
    run(*words, "steps=2")
    good = checkpoint.read_bytes()
    process = start(
        *words, "steps=4", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2,) * 2)
    )
    output = finish(process, 1)
    assert f"Cannot write {checkpoint}" in output
    assert "Traceback" not in output
    assert checkpoint.read_bytes() == good
    run(*words, "steps=4")
    assert column(tmp_path / "run/metrics.csv", "step") == [1, 2, 3, 4]
