"""Which process this is among those of one job, whoever started them: this command, torchrun or SLURM."""

import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from fire_train.config.machine import MachineOptions
from fire_train.errors import FireTrainError
from fire_train.networks.acceleration import prepare_process
from fire_train.runtime import terminal
from fire_train.runtime.devices import device_type

PATIENCE = timedelta(days=1)  # a rank may wait this long while another packs data; a dead rank is noticed at once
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

        def gather(value: Any) -> list[Any]:
            values = [None] * self.size
            torch.distributed.all_gather_object(values, value)
            return values

        return gather


def join_cluster(options: MachineOptions) -> Cluster:
    """Find this process's place, and set it up for its device."""
    _translate_slurm()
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
    elif rank and PARENT in env:
        threading.Thread(target=_end_with_parent, args=[int(env[PARENT])], daemon=True).start()
    elif size > 1:
        env[PARENT] = str(os.getpid())
    if kind == "cuda" and per_node > torch.cuda.device_count():
        raise FireTrainError(
            f"{per_node} processes per node need {per_node} GPUs, but {torch.cuda.device_count()} are visible.\n"
            "Lower devices. Under SLURM, ask for --gpus-per-node, so that every task sees all of them."
        )
    if rank:
        terminal.mute()
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = options.precision != "fp32"
    prepare_process(device)
    return Cluster(device, per_node, size, rank)


def _translate_slurm() -> None:
    """Make the tasks of an `srun` look like torchrun's. A batch script that runs the command directly is one task."""
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "LOCAL_RANK" in env:
        return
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


def _end_with_parent(parent: int) -> None:
    """A rank whose starter died would wait for it for ever, holding its GPU."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
