"""The search behind the `solvers` of a recipe or preset. It prints YAML to paste there.

python -m benchmarks.recipe_settings BUNDLE IMAGES [PROBLEM ...]

IMAGES must not be a test set. The motion kernels are generated, a different one for each crop.
"""

import sys
from pathlib import Path
from typing import Any

import optuna
import torch

from fire_train import Prior, Rng, fire_hqs, load_bundle
from fire_train.config.problems import FOUR_PROBLEMS, ProblemOptions
from fire_train.degradations import build_degradation
from fire_train.images import central_crop, find_images, read_image
from fire_train.metrics import psnr
from fire_train.pictures import to_batch
from fire_train.restorers.acceleration import prepare_process

CROPS, CROP_SIZE, ITERATIONS, TRIALS = 12, 80, 20, 45
STARTS = [
    (20, 1, 3, 0.005),
    (20, 1, 1, 0.05),
    (20, 1, 4, 0.02),
    (15, 0.4, 1, 0.08),
    (60, 0.4, 2, 0.08),
    (8, 0.3, 1, 0.03),
]


def narrowing(trial: optuna.Trial, trained: str) -> dict[str, Any]:
    if trained == "pixel_mask":
        return {"p": round(trial.suggest_float("p", 0.1, 0.9, step=0.05), 2)}
    noise = round(trial.suggest_float("noise", 0.005, 0.1, log=True), 3)
    if trained == "motion_blur":
        return {"sigma": [0, round(trial.suggest_float("spread", 0.02, 1, log=True), 2)], "noise": noise}
    return {"name": "gaussian_blur", "sigma": [0.01, round(trial.suggest_float("blur", 0.2, 4), 1)], "noise": noise}


def search(prior: Prior, truth: torch.Tensor, name: str) -> optuna.trial.FrozenTrial:
    measured = ProblemOptions.check(name).degradation()
    measured = measured.model_copy(update={"fixed": None}) if name == "motion_blur" else measured
    rng = Rng.of(0, range(len(truth)), truth.device)
    problem = build_degradation(measured)(truth, rng.split("measurement"))

    def score(trial: optuna.Trial) -> float:
        lam = float(f"{trial.suggest_float('lam', 1, 2000, log=True):.2g}")
        gamma, keys = (
            round(trial.suggest_float("gamma", 0.02, 1, log=True), 2),
            narrowing(trial, prior.degradation.options.name),
        )
        *_, step = fire_hqs(
            problem, [prior.narrowed(**keys)], lam=lam, gammas=[gamma], iterations=ITERATIONS, average=True, rng=rng
        )
        scores = {
            output: psnr(image.nan_to_num().clamp(0, 1), truth).mean().item()
            for output, image in step._asdict().items()
        }
        output = max(scores, key=scores.__getitem__)
        settings = {
            "lam": lam,
            "gamma": gamma,
            "iterations": ITERATIONS,
            "shift": False,
            "output": output,
            "degradation": keys,
        }
        trial.set_user_attr("settings", settings)
        return scores[output]

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, multivariate=True))
    for lam, gamma, blur, noise in STARTS:
        study.enqueue_trial({"lam": lam, "gamma": gamma, "blur": blur, "spread": blur / 8, "noise": noise})
    study.optimize(score, TRIALS)
    return study.best_trial


def main(bundle: str, images: str, *problems: str) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prepare_process(device)
    files = find_images([images])
    crops = [central_crop(read_image(path), CROP_SIZE) for _, path in files[:: max(1, len(files) // CROPS)][:CROPS]]
    prior = load_bundle(Path(bundle), device, "auto")
    for name in problems or FOUR_PROBLEMS:
        best = search(prior, to_batch(crops, device), name)
        settings = str(best.user_attrs["settings"]).replace("'", "").replace("False", "false")
        print(f"{name}: {settings}  # {best.value:.2f} dB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
