"""Every solver on the same measurements, with small priors trained here and the same `tune` for each one's settings.

python -m benchmarks.solver_table TRAINING_IMAGES TEST_IMAGES KERNEL OUT

The priors are the Gaussian and LaMa demos and a small DRUNet. None is trained through a solver, which would favour
that one. Settings are tuned on TRAINING_IMAGES, with generated motion kernels. Finished stages in OUT are reused.
"""

import re
import sys
from pathlib import Path
from typing import Any

import deepinv
import torch

import fire_train
from benchmarks import commands

HOLES = {"name": "inpainting", "mask": "random", "noise": 0.05}
UNTUNED = ("none", "direct")
TABLES: dict[str, tuple[list[dict[str, Any]], dict[str, tuple[list[str], str]]]] = {
    "solvers": (
        [{"name": "gaussian_blur"}, {"name": "motion_blur"}, {"name": "sr4"}],
        {
            "none": (["gauss"], "none"),
            "Wiener": (["gauss"], "wiener"),
            "TV": (["gauss"], "tv"),
            "direct, Restormer": (["gauss"], "direct"),
            "PnP, Restormer": (["gauss"], "pnp"),
            "ShaRP, Restormer": (["gauss"], "sharp"),
            "DRP, Restormer": (["gauss"], "drp"),
            "FiRe, Restormer": (["gauss"], "fire"),
            "PnP, DRUNet": (["denoiser"], "pnp"),
            "DPIR, DRUNet": (["denoiser"], "dpir"),
            "DiffPIR, DRUNet": (["denoiser"], "diffpir"),
            "FiRe, DRUNet": (["denoiser"], "fire"),
            "FiRe, both": (["gauss", "denoiser"], "fire"),
        },
    ),
    "conditioning": (
        [HOLES],
        {
            "DRUNet": (["denoiser"], "fire"),
            "LaMa, conditioned": (["conditioned"], "fire"),
            "LaMa + DRUNet": (["lama", "denoiser"], "fire"),
            "LaMa, conditioned + DRUNet": (["conditioned", "denoiser"], "fire"),
        },
    ),
}


def train_priors(images: str, out: Path) -> dict[str, dict[str, Any]]:
    """The keys of each prior that the tables name."""
    if not (start := out / "drunet.safetensors").exists():
        torch.manual_seed(0)
        weights = deepinv.models.DRUNet(nc=(16, 32, 64, 128), nb=2, pretrained=None).state_dict()
        out.mkdir(parents=True, exist_ok=True)
        torch.save(weights, out / "drunet.pth")
        commands.fire_train("import", out / "drunet.pth", "degradation=noise", f"out={start}")
    denoising = {"init": start, "data": images, "degradation": {"name": "noise", "noise": [0, 0.3]}, "lr": 2e-3}
    runs: dict[str, tuple[str, dict[str, Any]]] = {
        "denoiser": ("restormer_gauss", {**denoising, "steps": 4000}),
        "gauss": ("restormer_gauss", {"steps": 1600}),
        "lama": ("lama_random", {}),
    }
    plain = {"preset": "demo", "objective": "restoration", "stages": [], "validate": False}
    priors = {
        name: {"name": fire_train.train(recipe, **plain, **keys, out=out / name)}
        for name, (recipe, keys) in runs.items()
    }
    return {**priors, "conditioned": {**priors["lama"], "condition": True}}


def main(training: str, test: str, kernel: str, folder: str) -> None:
    out = Path(folder).resolve()
    trained = train_priors(training, out)
    for table, (problems, rows) in TABLES.items():
        methods = {}
        for label, (names, solver) in rows.items():
            priors: list[Any] = [trained[name] for name in names]
            if solver not in UNTUNED:
                files = [out / "tuned" / re.sub(r"\W+", "_", label) / f"{name}.safetensors" for name in names]
                priors = fire_train.tune(prior=priors, solver=solver, images=training, problem=problems, out=files)
            methods[label] = {"prior": priors, "solver": solver}
        scored = [{**each, "kernel": kernel} if each["name"] == "motion_blur" else each for each in problems]
        fire_train.evaluate(methods=methods, images=test, problem=scored, out=out / table)


if __name__ == "__main__":
    main(*sys.argv[1:])
