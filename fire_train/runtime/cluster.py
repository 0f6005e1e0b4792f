"""Which process this is among those of one job, whoever started them: this command, torchrun or SLURM."""

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from fire_train.config.machine import MachineOptions
from fire_train.errors import FireTrainError
from fire_train.runtime import failures, fast_paths, terminal
from fire_train.runtime.devices import device_type, start_gpu

PATIENCE = timedelta(minutes=30)  # for the other ranks, at the start and within a step
PATIENCE_FOR_RESULTS = timedelta(days=1)  # one rank may have hours more of evaluation left than another
PARENT = "FIRE_TRAIN_PARENT"


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    per_node: int
    size: int
    rank: int

    def lightning_options(self, strategy: Any, **strategy_options: Any) -> dict[str, Any]:
        """The arguments of a Trainer or Fabric. `strategy` is its class for DDP."""
        from lightning_fabric.plugins.environments import LightningEnvironment

        for name in ("pytorch_lightning", "lightning_fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
        if self.size > 1 and not torch.distributed.is_nccl_available():  # as on Windows
            strategy_options["process_group_backend"] = "gloo"
        return {
            "accelerator": self.device.type,
            "devices": self.per_node,
            "num_nodes": self.size // self.per_node,
            "strategy": strategy(timeout=PATIENCE, **strategy_options) if self.size > 1 else "auto",
            "plugins": [LightningEnvironment()],
        }

    def launch(self) -> Callable[[Any], list[Any]]:
        """Start the other processes, if this one has to. Returns a barrier that lists what each rank gave it."""
        if self.size == 1:
            return lambda value: [value]
        from lightning_fabric import Fabric
        from lightning_fabric.strategies import DDPStrategy

        with warnings.catch_warnings(action="ignore"):
            Fabric(**self.lightning_options(DDPStrategy)).launch()
        group: Any = torch.distributed.new_group(timeout=PATIENCE_FOR_RESULTS)

        def gather(value: Any) -> list[Any]:
            values = [None] * self.size
            torch.distributed.all_gather_object(values, value, group)
            return values

        return gather


def join_cluster(options: MachineOptions) -> Cluster:
    """Find this process's place, and set it up for its device."""
    under_srun = _translate_slurm()
    kind, env = device_type(options.accelerator), os.environ
    per_node = size = options.devices or 1
    local_rank = rank = int(env.get("LOCAL_RANK", 0))
    if "LOCAL_WORLD_SIZE" in env:
        per_node, size, rank = (int(env[name]) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "RANK"))
        if options.devices not in (None, per_node):
            raise FireTrainError(
                f"devices={options.devices}, but the launcher started {per_node} processes per node. Leave devices out."
            )
        if size % per_node:
            raise FireTrainError(
                f"{size} processes cannot be spread evenly, {per_node} to a node. Give each node as many."
            )
    if kind == "mps" and size > 1:
        raise FireTrainError("accelerator=mps runs in one process. Leave devices out.")
    if kind == "cuda" and per_node > torch.cuda.device_count():
        raise FireTrainError(
            f"{per_node} processes per node need {per_node} GPUs, but {torch.cuda.device_count()} are visible.\n"
            "Lower devices. Under SLURM, ask for --gpus-per-node, so that every task sees all of them."
        )
    if rank:
        terminal.mute()
    _guard_against_hangs(rank, size, under_srun)
    fast_paths.allowed = options.fast_paths
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        start_gpu(device)
    return Cluster(device, per_node, size, rank)


def _guard_against_hangs(rank: int, size: int, under_srun: bool) -> None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        failures.follow_parent(os.getppid(), save_first=True)
    if size == 1:
        return
    failures.leave_job_on_uncaught_errors()
    if under_srun:
        failures.follow_other_ranks()
        terminal.say(f"srun started {size} tasks. Each must run this command, and they wait 30 minutes for each other.")
    elif rank and PARENT in env:
        failures.follow_parent(int(env[PARENT]), save_first=False)
    elif "LOCAL_WORLD_SIZE" not in env:
        env[PARENT] = str(os.getpid())


def _translate_slurm() -> bool:
    """Make the tasks of an `srun` look like torchrun's. Tells whether this is one of several.

    A batch script that runs the command directly is one task. So is the shell of `srun --pty`, as no other gets input.
    """
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "LOCAL_RANK" in env or ("SLURM_PTY_PORT" in env and os.isatty(0)):
        return False
    from lightning_fabric.plugins.environments import SLURMEnvironment

    nodes = env.get("SLURM_STEP_NODELIST", env.get("SLURM_NODELIST", "127.0.0.1"))
    env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    env.setdefault(
        "MASTER_PORT", str(15_000 + (int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))) % 15_000)
    )
    env.update(
        WORLD_SIZE=str(tasks),
        LOCAL_WORLD_SIZE=str(-(-tasks // int(env.get("SLURM_STEP_NUM_NODES", 1)))),
        RANK=env["SLURM_PROCID"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        GROUP_RANK=env["SLURM_NODEID"],
    )
    if int(env["RANK"]) != int(env["GROUP_RANK"]) * int(env["LOCAL_WORLD_SIZE"]) + int(env["LOCAL_RANK"]):
        raise FireTrainError(
            "The tasks must fill the nodes evenly and in order: use srun --ntasks-per-node=N --distribution=block."
        )
    return True
