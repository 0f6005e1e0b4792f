"""On held-out images: how well the network undoes its own degradation, and how good a prior it is."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, distributed

from fire_train.cells import Cell, cells_of
from fire_train.config.problems import ProblemOptions
from fire_train.evaluation.cases import Case, plans_for
from fire_train.evaluation.metrics import HIGHEST_PSNR, Protocol, psnr, ssim
from fire_train.evaluation.scoring import Scorer, mean_psnr
from fire_train.images.files import NamedImage, central_crop
from fire_train.images.tensors import to_batch
from fire_train.methods import Method
from fire_train.prior import Prior
from fire_train.rng import Rng

DRAWS = 4
SCORES = ("val_psnr", "val_ssim", "val_input_psnr")
FIRE_SCORE = "val_fire_psnr"
FIRE_SIZE, FIRE_ITERATIONS = 96, 20


@torch.no_grad()
def before_and_after(
    prior: Prior, image: NamedImage, number: int, draw: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Truth, degraded and restored. The draw is the same at every step and for every seed."""
    truth = to_batch([image.pixels], device)
    degraded, restored = prior.draw(truth, Rng.of(0, [f"validation {number} {draw}"], device))
    return truth, degraded.as_image(truth).clamp(0, 1), restored.clamp(0, 1)


def validate(
    prior: Prior, images: Sequence[NamedImage], device: torch.device, rank: int, ranks: int
) -> dict[str, float]:
    """Mean scores. Each draw is scored by one rank, and a rank with none adds nothing."""
    cases = [(number, draw) for number in range(len(images)) for draw in range(DRAWS)]
    scores = torch.zeros(len(cases), len(SCORES), device=device)
    for index in range(rank, len(cases), ranks):
        number, draw = cases[index]
        truth, degraded, restored = before_and_after(prior, images[number], number, draw, device)
        scores[index] = torch.cat([psnr(restored, truth), ssim(restored, truth), psnr(degraded, truth)])
    if ranks > 1:
        distributed.all_reduce(scores)
    return dict(zip(SCORES, scores.clamp(max=HIGHEST_PSNR).mean(0).tolist(), strict=True))


def first_cells(problems: Sequence[ProblemOptions]) -> list[Cell]:
    """A run on a folder of kernels is proved on the first of them."""
    return [cells_of(problem)[0] for problem in problems]


def score_as_prior(
    prior: Prior,
    images: Sequence[NamedImage],
    problems: Sequence[ProblemOptions],
    device: torch.device,
    rank: int,
    ranks: int,
) -> float:
    """The mean PSNR of a short FiRe run on small crops, with the bundle's settings. The ranks share the runs."""
    cases = [Case.of(NamedImage(image.name, central_crop(image.pixels, FIRE_SIZE))) for image in images]
    plans = plans_for([Method.fire("FiRe", [prior])], first_cells(problems), cases)
    runs, scorer = [(plan, case) for plan, own in plans for case in own], Scorer(Protocol(), device, brief=True)
    scores = torch.zeros(len(runs), device=device)
    for index in range(rank, len(runs), ranks):
        plan, case = runs[index]
        short = replace(plan, settings=[plan.settings[0].changed(iterations=min(plan.iterations, FIRE_ITERATIONS))])
        scores[index] = mean_psnr(row for row, _ in scorer.score(short, [case], 0))
    if ranks > 1:
        distributed.all_reduce(scores)
    return scores.mean().item()
