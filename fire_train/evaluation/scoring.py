"""One plan on some images: measure, solve, score."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from fire_train.evaluation.cases import Case, measure
from fire_train.evaluation.metrics import Lpips, Protocol, psnr, ssim
from fire_train.images.tensors import to_picture
from fire_train.networks.acceleration import accelerate
from fire_train.solvers.fire import has_diverged
from fire_train.solvers.methods import Plan

PIXELS_PER_BATCH = {"cpu": 256 * 256, "cuda": 1024 * 1024}


@dataclass(frozen=True)
class Row:
    """A row of `results.csv`. Scores that do not exist are NaN; `curve` is the PSNR at each iteration."""

    image: str
    problem: str
    method: str
    seed: int
    status: str = "ok"
    psnr: float = math.nan
    ssim: float = math.nan
    lpips: float = math.nan
    input_psnr: float = math.nan
    seconds: float = math.nan
    curve: list[float] = field(default_factory=list)
    input_ssim: float = math.nan

    @property
    def identity(self) -> tuple[str, str, str, int]:
        return self.image, self.problem, self.method, self.seed


def batches(plan: Plan, cases: Sequence[Case], device: torch.device) -> Iterator[Sequence[Case]]:
    """Images of one size are solved together, which changes only rounding."""
    by_size = defaultdict(list)
    for case in cases:
        by_size[case.size].append(case)
    for size, alike in by_size.items():
        count = 1 if plan.solver == "diffpir" else max(1, PIXELS_PER_BATCH[device.type] // math.prod(size))
        starts = range(0, len(alike), count)
        for prior in plan.priors:
            accelerate(prior.restorer.network, device, calls=len(starts) * plan.iterations, training=False)
        yield from (alike[start : start + count] for start in starts)


@dataclass(frozen=True)
class Scorer:
    protocol: Protocol
    device: torch.device
    lpips: Lpips | None = None

    def score(self, plan: Plan, cases: Sequence[Case], seed: int) -> Iterator[tuple[Row, np.ndarray]]:
        """Each case's row and restored picture."""
        for batch in batches(plan, cases, self.device):
            yield from self._score_batch(plan, batch, seed)

    @torch.no_grad()
    def _score_batch(self, plan: Plan, cases: Sequence[Case], seed: int) -> Iterator[tuple[Row, np.ndarray]]:
        truth, problem, rng = measure(cases, plan.degradation, seed, self.device)
        prepare, (height, width) = self.protocol.prepare, truth.shape[-2:]
        target, errors, started = prepare(truth), [], time.perf_counter()
        for step in plan.steps(problem, rng):
            result = plan.result(step)[..., :height, :width]
            errors.append((prepare(result) - target).square().mean((1, 2, 3)))
        curves = (-10 * torch.stack(errors, 1).log10()).tolist()
        seconds = (time.perf_counter() - started) / len(cases)

        sane = (~has_diverged(result)).tolist()
        result = result.nan_to_num()
        scores = {"psnr": psnr(prepare(result), target), "ssim": ssim(prepare(result), target)}
        if self.lpips:
            scores["lpips"] = self.lpips(result, truth)
        degraded = prepare(problem.as_image(truth))
        before, similarity = psnr(degraded, target).tolist(), ssim(degraded, target).tolist()
        for n, case in enumerate(cases):
            outcome = {name: values[n].item() for name, values in scores.items()} if sane[n] else {"status": "diverged"}
            row = Row(
                case.name,
                plan.problem.name,
                plan.label,
                seed,
                input_psnr=before[n],
                input_ssim=similarity[n],
                seconds=seconds,
                curve=curves[n],
                **outcome,
            )
            yield row, to_picture(result[n])
