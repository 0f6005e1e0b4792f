"""Solving with the shipped prior against deepinv's DPIR, and a step through the solver against its unfolded model.

python -m benchmarks.against_deepinv [SIDE]

Both sides run in this one process, on the same cores. DRUNet has random weights, which take as long as trained ones.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import deepinv
import torch
from deepinv.physics.functional import gaussian_blur

import fire_train
from fire_train.config.recipes import train_config
from fire_train.networks import winograd
from fire_train.networks.restorer import Memory
from fire_train.physics import Identity
from fire_train.runtime.devices import uses_bf16
from fire_train.runtime.process import prepare_process
from fire_train.training.history import read_history

STEPS, BATCH, PATCH, CALLS = 24, 4, 64, 7
UNUSED = {name: {"weight": 0} for name in train_config({"recipe": "unet_general"}).unroll.problems}
ONE_BLUR = {"problems": {**UNUSED, "gaussian_blur": {"degradation": {"sigma": 2}}}, "model_errors": 0}
OURS = {
    "one blur and Adam, as deepinv has them": {"optimizer": "adam", "unroll": ONE_BLUR},
    "the same with gradients through all calls": {"optimizer": "adam", "unroll": {**ONE_BLUR, "gradient_calls": CALLS}},
    "the recipe's eight problems and SOAP": {},
}
ROUNDS = 4  # the sides take turns, and each one's fastest round counts


def fastest(work: Callable[[], Any], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def blur(side: int) -> Any:
    noise = deepinv.physics.GaussianNoise(0.01)
    return deepinv.physics.BlurFFT((3, side, side), gaussian_blur(sigma=(2.0, 2.0)), noise_model=noise)


@torch.no_grad()
def solving(side: int) -> None:
    physics, theirs = blur(side), {}
    y = physics(torch.rand(1, 3, side, side))
    problem = fire_train.InverseProblem(y, physics, 0.01)
    priors = {each: fire_train.load_bundle("unet_general", precision=each) for each in ("auto", "int8", "fp32")}
    ours = {key: fastest(partial(fire_train.solve, problem, each, "gaussian_blur"), 4) for key, each in priors.items()}
    precisions = (False, True) if uses_bf16("auto", y.device) else (False,)
    for bf16, layout in product(precisions, (torch.contiguous_format, torch.channels_last)):
        drunet = deepinv.models.DRUNet(pretrained=None).to(memory_format=layout)
        drunet.forward = torch.autocast("cpu", enabled=bf16)(drunet.forward)
        drunet(y[..., :64, :64], 0.1)
        drunet.register_forward_hook(lambda module, inputs, output: output.float())
        dpir = deepinv.optim.DPIR(0.01, drunet)
        theirs[f"{'bf16' if bf16 else 'fp32'}, {layout}"] = fastest(lambda dpir=dpir: dpir(y, physics), 1)  # type: ignore[misc]
    best = min(theirs, key=theirs.__getitem__)
    print(f"Deblurring {side} x {side}: DPIR {theirs[best]:.1f} s ({best})")
    for asked, seconds in ours.items():
        print(f"  ours, {asked} ({priors[asked].restorer.precision}): {seconds:.2f} s, {theirs[best] / seconds:.1f}x")


def our_step(keys: dict[str, Any]) -> float:
    """The mean over whole rounds of six steps, of which one has all the gradients. The first round warms up."""
    with tempfile.TemporaryDirectory() as folder:
        unroll = {"calls": CALLS, "restoration": 0, "gray": 0, **keys.get("unroll", {})}
        keys = keys | {"steps": 6 + STEPS, "batch_size": BATCH, "patch_size": PATCH, "stages": [], "unroll": unroll}
        fire_train.train("unet_general", **keys, data="demo", validate=False, accelerator="cpu", out=folder)
        return fmean(BATCH / row["images_per_second"] for row in read_history(Path(folder, "metrics.csv"))[-STEPS:])


class Remembering(deepinv.models.Denoiser):
    """With the network's memory, as in our solver. Without it, the network would also turn its filters at each call."""

    def __init__(self) -> None:
        super().__init__()
        self.restorer = fire_train.load_bundle("unet_general", precision="auto").requires_grad_(True).restorer
        self.memory: Memory = {}

    def forward(self, x: torch.Tensor, sigma: torch.Tensor, **unused: Any) -> torch.Tensor:
        return self.restorer(fire_train.InverseProblem(x, Identity(), sigma.reshape(-1)), self.memory)


def their_trainer(compiled: bool) -> Any:
    denoiser = Remembering()
    if compiled:
        denoiser.restorer.network.compile(dynamic=False)
    schedules = {
        "stepsize": [50.0] * CALLS,
        "sigma_denoiser": [0.05] * CALLS,
        "trainable_params": ["stepsize", "g_param"],
    }
    model = deepinv.optim.HQS(deepinv.optim.L2(), deepinv.optim.PnP(denoiser), max_iter=CALLS, unfold=True, **schedules)
    model.register_forward_pre_hook(lambda *_: denoiser.memory.clear())
    images = deepinv.datasets.TensorDataset(x=torch.rand(STEPS * BATCH, 3, PATCH, PATCH))
    return deepinv.Trainer(
        model,
        blur(PATCH),
        torch.optim.Adam(model.parameters(), 1e-4, fused=True),
        torch.utils.data.DataLoader(images, BATCH),
        **{"epochs": 1, "online_measurements": True, "device": "cpu", "save_path": None, "metrics": None},
        **{"verbose": False, "show_progress_bar": False},
    )


def their_step(trainer: Any, tiles: bool) -> float:
    with nullcontext() if tiles else patch.object(winograd, "suits", lambda *_: False):
        return fastest(trainer.train, 1) / STEPS


def training() -> None:
    """The same network, calls and batch. deepinv's side has PyTorch's convolutions, or borrows ours."""
    eager, compiled = their_trainer(compiled=False), their_trainer(compiled=True)
    theirs = {"eager": (eager, False), "compiled": (compiled, False), "with our convolutions": (eager, True)}
    steps = {name: partial(their_step, *each) for name, each in theirs.items()}
    steps |= {name: partial(our_step, keys) for name, keys in OURS.items()}
    rounds = [{name: step() for name, step in steps.items()} for _ in range(ROUNDS)]
    seconds = {name: min(each[name] for each in rounds) for name in steps}
    stock, lent = min(seconds["eager"], seconds["compiled"]), seconds["with our convolutions"]
    print("A step of deepinv:", ", ".join(f"{name} {seconds[name]:.3f} s" for name in theirs))
    for name in OURS:
        ratios = f"{stock / seconds[name]:.2f}x, and {lent / seconds[name]:.2f}x when it borrows our convolutions"
        print(f"  ours, {name}: {seconds[name]:.3f} s, {ratios}")


if __name__ == "__main__":
    prepare_process()
    solving(int(sys.argv[1]) if sys.argv[1:] else 512)
    training()
