"""The one scoring loop: measure, solve, score."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from fire_train.evaluation.cases import Case, measure
from fire_train.evaluation.metrics import HIGHEST_PSNR, Lpips, Protocol, psnr, ssim
from fire_train.images.tensors import to_picture
from fire_train.methods import Plan
from fire_train.networks.acceleration import accelerate
from fire_train.networks.planes import to_visible
from fire_train.problem import has_diverged
from fire_train.runtime.process import is_out_of_memory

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
    kernel: str = ""
    noise: float = math.nan
    calls: int = 0

    @property
    def cell(self) -> tuple[str, str, float]:
        return self.problem, self.kernel, self.noise

    @property
    def identity(self) -> "Identity":
        return self.image, self.cell, self.method, self.seed


Identity = tuple[str, tuple[str, str, float], str, int]


def blank_row(identity: Identity, status: str = "ok") -> Row:
    image, (problem, kernel, noise), method, seed = identity
    return Row(image, problem, method, seed, status, kernel=kernel, noise=noise)


def mean_psnr(rows: Iterable[Row], score: str = "psnr") -> float:
    """For choosing among settings or weights. An image that diverges counts as 0 dB."""
    return fmean(0 if math.isnan(value := getattr(row, score)) else min(value, HIGHEST_PSNR) for row in rows)


def batches(cases: Sequence[Case], pixels: int) -> Iterator[Sequence[Case]]:
    """Images of one size are solved together, up to this many pixels, which changes only rounding."""
    by_size = defaultdict(list)
    for case in cases:
        by_size[case.size].append(case)
    for size, alike in by_size.items():
        count = max(1, pixels // math.prod(size))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def comparable(image: Tensor, truth: Tensor) -> Tensor:
    """A result at its truth's size, as it is scored and shown."""
    return to_visible(image[..., : truth.shape[-2], : truth.shape[-1]])


@dataclass(frozen=True)
class Scorer:
    """`brief` leaves out SSIM, the curves and the fast paths, for the many small runs of tuning and validation."""

    protocol: Protocol
    device: torch.device
    lpips: Lpips | None = None
    brief: bool = False

    def score(self, plan: Plan, cases: Sequence[Case], seed: int) -> Iterator[tuple[Row, np.ndarray]]:
        """Each case's row and restored picture."""
        pixels = PIXELS_PER_BATCH.get(self.device.type, PIXELS_PER_BATCH["cpu"]) * plan.settings[0].batches
        groups = list(batches(cases, pixels))
        for prior in () if self.brief else plan.priors:
            accelerate(prior.restorer.network, self.device, calls=len(groups) * plan.iterations, training=False)
        for group in groups:
            yield from self._within_memory(plan, group, seed)

    def _within_memory(self, plan: Plan, cases: Sequence[Case], seed: int) -> list[tuple[Row, np.ndarray]]:
        try:
            return list(self._score_batch(plan, cases, seed))
        except RuntimeError as error:
            if len(cases) == 1 or not is_out_of_memory(error):
                raise
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        return [scored for half in halves for scored in self._within_memory(plan, half, seed)]

    @torch.no_grad()
    def _score_batch(self, plan: Plan, cases: Sequence[Case], seed: int) -> Iterator[tuple[Row, np.ndarray]]:
        clean, problem, rng = measure(cases, plan.cell.degradation, seed, self.device)
        prepare, truth = self.protocol.at_scale(plan.cell.degradation.options.downscale).prepare, to_visible(clean)
        networks = {prior.restorer for prior in plan.priors}
        target, errors, started, calls = prepare(truth), [], time.perf_counter(), sum(n.calls for n in networks)
        for step in plan.steps(problem, rng):
            result = comparable(plan.result(step), truth)
            if not self.brief:
                errors.append((prepare(result) - target).square().mean((1, 2, 3)))
        curves = (-10 * torch.stack(errors, 1).log10()).tolist() if errors else [[]] * len(cases)
        spent = {
            "seconds": (time.perf_counter() - started) / len(cases),
            "calls": sum(n.calls for n in networks) - calls,
        }

        sane, result = (~has_diverged(result)).tolist(), result.nan_to_num()
        metrics = {"psnr": psnr} if self.brief else {"psnr": psnr, "ssim": ssim}
        scores = {name: metric(prepare(result), target).tolist() for name, metric in metrics.items()}
        if self.lpips:
            scores["lpips"] = self.lpips(result, truth).tolist()
        degraded = prepare(comparable(problem.as_image(clean), truth))
        before = {f"input_{name}": metric(degraded, target).tolist() for name, metric in metrics.items()}
        for n, case in enumerate(cases):
            row = blank_row((case.name, plan.cell.identity, plan.label, seed), "ok" if sane[n] else "diverged")
            known = {name: values[n] for name, values in (before | scores if sane[n] else before).items()}
            yield Row(**{**vars(row), **known, **spent, "curve": curves[n]}), to_picture(result[n])
