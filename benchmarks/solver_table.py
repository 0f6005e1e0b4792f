"""Every solver on the same measurements, with small priors trained here and an equal search for each one's settings.

python -m benchmarks.solver_table TRAINING_IMAGES TEST_IMAGES KERNEL OUT

The priors are the Gaussian and LaMa demos and a small DRUNet. Settings are searched on crops of TRAINING_IMAGES, with
the generated motion kernel. Finished stages in OUT are reused.
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import deepinv
import numpy as np
import optuna
import torch
from fire_train.evaluation.priors import PriorShelf

from fire_train.cli import main as fire_train
from fire_train.config.evaluation import MethodOptions
from fire_train.config.problems import ProblemOptions
from fire_train.evaluation.cases import Case
from fire_train.evaluation.metrics import Protocol
from fire_train.evaluation.scoring import Scorer
from fire_train.images.files import NamedImage, central_crop, read_image
from fire_train.images.finding import find_images
from fire_train.runtime.devices import device_type

TRIALS, CROPS, CROP_SIZE = 20, 4, 80
HQS = {"iterations": 20, "shift": False, "output": "u"}
HOLES = {"name": "inpainting", "mask": "random", "noise": 0.05}
TABLES: dict[str, tuple[list[Any], dict[str, tuple[list[str], str]]]] = {
    "solvers": (
        ["gaussian_blur", "motion_blur", "sr4"],
        {
            "none": ([], "none"),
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


def run(*words: object) -> None:
    if fire_train([str(word) for word in words]):
        sys.exit(1)


def train_priors(images: str, out: Path) -> dict[str, Path]:
    if not (start := out / "drunet.safetensors").exists():
        torch.manual_seed(0)
        weights = deepinv.models.DRUNet(nc=(16, 32, 64, 128), nb=2, pretrained=None).state_dict()
        out.mkdir(parents=True, exist_ok=True)
        torch.save(weights, out / "drunet.pth")
        run("import", out / "drunet.pth", "degradation=noise", f"out={start}")
    denoising = [
        f"init={start}",
        f"data={images}",
        "degradation=noise",
        "degradation.noise=[0,0.3]",
        "lr=2e-3",
        "steps=4000",
    ]
    run("recipe=restormer_gauss", "preset=demo", *denoising, "validate=false", f"out={out / 'denoiser'}")
    run("recipe=restormer_gauss", "preset=demo", "steps=1600", f"out={out / 'gauss'}")
    run("recipe=lama_random", "preset=demo", f"out={out / 'lama'}")
    return {name: out / name / "prior.safetensors" for name in ("gauss", "lama", "denoiser")}


def suggest(trial: Any, priors: list[str], solver: str) -> dict[str, Any]:
    """A method. A network's degradation is searched only where the solver uses it."""

    def number(name: str, low: float, high: float) -> float:
        return float(f"{trial.suggest_float(name, low, high, log=True):.2g}")

    def prior(name: str) -> dict[str, Any]:
        if name == "conditioned":
            return {"name": "lama", "condition": True}
        keys: dict[str, Any] = {}
        if name == "gauss" and solver in ("fire", "sharp", "drp"):
            keys["sigma"] = [0.01, number("blur", 0.3, 4)]
        if name == "lama":
            keys["p"] = number("p", 0.1, 0.9)
        elif solver in ("fire", "sharp") or (name, solver) == ("denoiser", "pnp"):
            keys["noise"] = number(f"noise of {name}", 0.005, 0.1)
        return {"name": name, "degradation": keys}

    keys: dict[str, Any] = {}
    if solver in ("fire", "pnp"):
        keys = {**HQS, "lam": number("lam", 1, 1000), "gamma": [number(f"gamma of {name}", 0.03, 1) for name in priors]}
    elif solver == "sharp":
        keys = {"step": number("step", 0.5, 2), "tau": number("tau", 0.003, 1), "iterations": 60}
    elif solver == "drp":
        keys = {"mu": number("mu", 0.003, 1), "gamma": [number("gamma", 0.03, 1)], "iterations": 20}
    elif solver == "diffpir":
        keys = {"lam": number("lam", 1, 100), "zeta": number("zeta", 0.05, 1)}
    return {"prior": [prior(name) for name in priors], "solver": {"name": solver, **keys}}


def search(
    priors: list[str], solver: str, problem: ProblemOptions, shelf: PriorShelf, cases: list[Case]
) -> dict[str, Any]:
    def score(trial: optuna.Trial) -> float:
        plan = shelf.method("trial", MethodOptions.check(suggest(trial, priors, solver))).plan(problem)
        return fmean(np.nan_to_num(row.psnr) for row, _ in Scorer(Protocol(), shelf.device).score(plan, cases, 0))

    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=7, multivariate=True)
    )
    study.optimize(score, 1 if solver in ("none", "direct", "dpir") else TRIALS)
    return suggest(optuna.trial.FixedTrial(study.best_params), priors, solver)


def main(training: str, test: str, kernel: str, folder: str) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    out, files = Path(folder).resolve(), find_images([training])
    bundles = train_priors(training, out)
    shelf = PriorShelf(bundles, torch.device(device_type("auto")), "auto")
    crops = files[:: max(1, len(files) // CROPS)][:CROPS]
    cases = [Case.of(NamedImage(name, central_crop(read_image(path), CROP_SIZE))) for name, path in crops]
    for table, (problems, methods) in TABLES.items():
        for problem in map(ProblemOptions.check, problems):
            if not (recipe := out / f"{table}-{problem.name}.yaml").exists():
                found = {label: search(*method, problem, shelf, cases) for label, method in methods.items()}
                named = {name: str(path) for name, path in bundles.items()}
                recipe.write_text(
                    json.dumps({"problem": [problem.plain()], "bundles": named, "methods": found}, indent=1)
                )
            levin = [f"problem.kernel={kernel}"] * (problem.name == "motion_blur")
            run("eval", f"recipe={recipe}", f"images={test}", *levin, f"out={recipe.with_suffix('')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
