"""The parts of a run's report that show its training: curves, sample degradations, and the network's results."""

import math
from collections.abc import Sequence

import torch

from fire_train.evaluation.metrics import psnr
from fire_train.images.files import NamedImage, is_gray
from fire_train.images.tensors import to_picture
from fire_train.prior import Prior
from fire_train.reports.charts import line_chart
from fire_train.reports.crops import side_by_side
from fire_train.reports.page import Picture, Section
from fire_train.training.validation import FIRE_SCORE, before_and_after

SHOWN_IMAGES, SHOWN_DRAWS = 4, 3
CURVE_POINTS = 400


def curves(history: list[dict[str, float]], one_pass: bool) -> Section:
    size = -(-len(history) // CURVE_POINTS)
    groups = [history[start : start + size] for start in range(0, len(history), size)]

    def smoothed(name: str) -> tuple[list[float], list[float]]:
        finite = [[row[name] for row in group if math.isfinite(row[name])] for group in groups]
        return [group[-1]["step"] for group in groups], [
            sum(values) / len(values) if values else math.nan for values in finite
        ]

    charts = [line_chart("Training loss", "step", "loss", {"loss": smoothed("loss")})]
    if one_pass and len(scored := [row for row in history if "val_psnr" in row]) > 1:
        steps = [row["step"] for row in scored]
        lines = {
            label: (steps, [row[name] for row in scored])
            for label, name in (("restored", "val_psnr"), ("degraded", "val_input_psnr"))
        }
        charts.append(line_chart("Held-out images", "step", "PSNR (dB)", lines))
    if len(solved := [row for row in history if FIRE_SCORE in row]) > 1:
        line = ([row["step"] for row in solved], [row[FIRE_SCORE] for row in solved])
        charts.append(line_chart("As a prior, on small crops", "step", "PSNR (dB)", {"FiRe": line}))
    charts.append(
        line_chart("Throughput", "step", "images per second", {"rate": smoothed("images_per_second")}, from_zero=True)
    )
    skipped = int(history[-1]["skipped"])
    return Section(
        "Training", notes=[f"{skipped:,} steps were not finite, and were skipped."] if skipped else [], charts=charts
    )


def samples(prior: Prior, images: Sequence[NamedImage], device: torch.device) -> list[Section]:
    def shown(label: str, image: torch.Tensor, truth: torch.Tensor) -> Picture:
        image = image.mean(1, keepdim=True) if is_gray(to_picture(truth[0])) else image
        return Picture(to_picture(image[0]), label, f"{psnr(image, truth[:, : image.shape[1]]).item():.2f} dB")

    draws = [before_and_after(prior, images[0], 0, draw, device) for draw in range(SHOWN_DRAWS)]
    sampled = side_by_side(
        images[0].name,
        [
            Picture(to_picture(draws[0][0][0]), "truth"),
            *(shown(f"draw {n}", y, x) for n, (x, y, _) in enumerate(draws, 1)),
        ],
    )
    galleries = []
    for number, image in enumerate(images[:SHOWN_IMAGES]):
        truth, degraded, restored = before_and_after(prior, image, number, 0, device) if number else draws[0]
        galleries.append(
            side_by_side(
                image.name,
                [
                    Picture(to_picture(truth[0]), "truth"),
                    shown("degraded", degraded, truth),
                    shown("restored", restored, truth),
                ],
            )
        )
    return [
        Section("Sample degradations", galleries=[sampled]),
        Section("Before and after the network", galleries=galleries),
    ]
