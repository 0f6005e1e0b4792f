"""How well the network undoes its own degradation on held-out images."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from fire_train.images import NamedImage
from fire_train.metrics import psnr, ssim
from fire_train.pictures import to_batch
from fire_train.prior import Prior
from fire_train.seeds import Rng

DRAWS = 4
SCORES = ("val_psnr", "val_ssim", "val_input_psnr")
HIGHEST_PSNR = 100.0  # an image that comes through untouched must not make the mean infinite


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
