"""A recipe for a GPU must not start on a CPU by accident, where it would take weeks."""

import copy
import time

import torch

from fire_train.config.training import TrainConfig
from fire_train.errors import FireTrainError
from fire_train.prior import Prior
from fire_train.rng import Rng
from fire_train.runtime.cluster import Cluster
from fire_train.training.start import choose_trained_layers

DAY = 86_400
PROBE_SIDE = 64
LONG_ENOUGH = 0.1  # seconds for one pass; a shorter one is mostly overhead
FEW_PIXELS = 10**8  # over a whole run: a day would be a second for 1,000 of them, and no network is that slow


def refuse_days_on_a_cpu(prior: Prior, config: TrainConfig, cluster: Cluster, steps: int, calls: int = 1) -> None:
    """`steps` are left, and each calls the network `calls` times for every patch."""
    share = -(-config.batch_size // cluster.size)
    pixels = steps * calls * share * config.patch_size**2
    if config.accelerator != "auto" or cluster.device.type != "cpu" or pixels < FEW_PIXELS:
        return
    if (days := pixels * _seconds_per_pixel(prior, config, share, DAY / pixels) / DAY) > 1:
        raise FireTrainError(
            f"torch finds no GPU that it can use, and on this CPU the run would take about {days:,.1f} days.\n"
            "Use a machine with an NVIDIA GPU, or a recipe for a CPU such as unet_cpu, or try preset=demo.\n"
            "To start it here all the same, add accelerator=cpu."
        )


def _seconds_per_pixel(prior: Prior, config: TrainConfig, share: int, quick: float) -> float:
    """From ever larger passes of a copy, which stop as soon as one is as fast as `quick`."""
    choose_trained_layers(prior := copy.deepcopy(prior), config)
    prior.place("cpu", config.precision)
    side, count, best = min(config.patch_size, PROBE_SIDE), 1, float("inf")
    while True:
        for _ in range(2):  # the first of a size also chooses its kernels
            started = time.perf_counter()
            prior(torch.full((count, 3, side, side), 0.5), Rng.of(0, range(count))).mean().backward()
            seconds = time.perf_counter() - started
            if (best := min(best, seconds / (count * side**2))) <= quick:
                return best
        if count >= 4 and (seconds > LONG_ENOUGH or count * side**2 >= share * config.patch_size**2):
            return best
        count *= 4
