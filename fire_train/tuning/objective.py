"""How a trial is scored: on crops, in stages, on the problem as asked and on its neighbours."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch

from fire_train.config.degradations import MotionBlurOptions
from fire_train.config.evaluation import MethodOptions
from fire_train.config.problems import STANDARD_SIGMA, ProblemOptions
from fire_train.config.solvers import Tuned
from fire_train.degradations import build_degradation
from fire_train.evaluation.cases import Case, as_one_kind, measure
from fire_train.evaluation.metrics import HIGHEST_PSNR, psnr
from fire_train.evaluation.scoring import batches
from fire_train.images.files import NamedImage
from fire_train.prior import Prior
from fire_train.solvers.methods import Method, Plan

STAGES = ((1.0, None), (1.0, 1.0), (2.0, 0.8), (0.5, 1.2))
"""Factors on the noise and on the blur's size. All but the first draw their own motion kernels."""
MOTION_SPREAD = (0.2, 0.5)
CANDIDATES = 4


def crops_of(cases: Sequence[Case], count: int, side: int, seed: int) -> list[Case]:
    """From as many images as possible, each the most detailed of a few: an image's error lies in its detail."""
    images = sorted({case.digest: case for case in cases}.items())
    draw, crops = random.Random(seed), []
    draw.shuffle(images)
    for number, (_, case) in enumerate(images[:count]):
        pixels = case.load()
        for copy in range(number, count, len(images)):
            corners = ([draw.randint(0, max(length - side, 0)) for length in case.size] for _ in range(CANDIDATES))
            crop = max((pixels[top : top + side, left : left + side] for top, left in corners), key=_detail)
            crops.append(Case.of(NamedImage(f"{copy} {case.name}", crop.copy())))
    return as_one_kind(crops)


def _detail(pixels: np.ndarray) -> float:
    return sum(float(np.square(np.diff(pixels, axis=axis)).sum()) for axis in (0, 1))


@dataclass(frozen=True)
class Objective:
    problem: ProblemOptions
    crops: Sequence[Case]
    seed: int
    device: torch.device

    @property
    def stages(self) -> int:
        return min(len(STAGES), len(self.crops))

    def of_settings(self, method: Method, entries: Sequence[Tuned]) -> Iterator[dict[str, float]]:
        """The settings go into the priors, so they are scored just as a tuned bundle will use them."""
        priors = [prior for prior in method.priors if prior]
        carrying = [
            Prior(prior.restorer, prior.degradation, tuned=[entry])
            for prior, entry in zip(priors, entries, strict=True)
        ]
        options = MethodOptions.check({"prior": ["identity"] * len(priors), "solver": method.options.solver.name})
        return self.of_method(Method(method.label, options, carrying))

    @torch.no_grad()
    def of_method(self, method: Method) -> Iterator[dict[str, float]]:
        """After each stage, the mean PSNR so far of x, of u and of the input."""
        scores: dict[str, list[float]] = {"x": [], "u": [], "input": []}
        for number, stage in enumerate(STAGES[: self.stages]):
            plan = self._plan(method, *stage)
            for cases in batches(plan, self.crops[number :: len(STAGES)], self.device):
                truth, problem, rng = measure(cases, plan.degradation, self.seed, self.device)
                images = {**plan.last_step(problem, rng)._asdict(), "input": problem.as_image(truth)}
                for output, image in images.items():
                    image = image[..., : truth.shape[-2], : truth.shape[-1]].clamp(0, 1)
                    scores[output] += [
                        0 if math.isnan(v) else min(v, HIGHEST_PSNR) for v in psnr(image, truth).tolist()
                    ]
            yield {output: fmean(values) for output, values in scores.items()}

    def _plan(self, method: Method, noise: float, blur: float | None) -> Plan:
        changes = {"noise": min(self.problem.noise * noise, 1)}
        if blur and self.problem.name == "gaussian_blur":
            changes["sigma"] = min(blur * (STANDARD_SIGMA if self.problem.sigma is None else self.problem.sigma), 20)
        plan = method.plan(self.problem.model_copy(update=changes), self.crops[0].gray)
        own_kernel = self.problem.kernel and blur == 1
        if blur and self.problem.name == "motion_blur" and not own_kernel:
            paths = MotionBlurOptions.check({**changes, "sigma": [blur * spread for spread in MOTION_SPREAD]})
            return replace(plan, degradation=build_degradation(paths))
        return plan
