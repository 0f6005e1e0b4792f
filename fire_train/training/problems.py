"""The problems that `objective=solver` draws: one for each patch, with its own operator and noise level."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fire_train.config.unrolling import UnrollOptions
from fire_train.degradations import build_degradation
from fire_train.degradations.base import with_channels
from fire_train.problem import InverseProblem, noise_in_rgb
from fire_train.rng import Rng, rows_of
from fire_train.training.model_errors import MODEL_ERRORS, with_model_error


class Drawn(NamedTuple):
    """The samples of a batch that got one kind of problem. `number` is its place among the recipe's problems."""

    number: int
    truth: Tensor
    problem: InverseProblem
    rng: Rng


class Stacked:
    """Problems with images of one shape as one batch. It has what FiRe's iterations ask of an `InverseProblem`."""

    def __init__(self, parts: Sequence[InverseProblem]) -> None:
        self.parts, self.sizes = parts, [len(part.y) for part in parts]
        self.sigma = torch.cat([part.y.new_zeros(len(part.y)) + part.sigma for part in parts])

    def start(self) -> Tensor:
        return torch.cat([part.start() for part in self.parts])

    def prox(self, u: Tensor, lam: Tensor) -> Tensor:
        shares = zip(self.parts, u.split(self.sizes), lam.split(self.sizes), strict=True)
        return torch.cat([part.prox(own, weight) for part, own, weight in shares])


class ProblemSampler:
    """The host decides which sample gets what, from the same streams as the device, so it never waits."""

    def __init__(self, options: UnrollOptions) -> None:
        self.options, problems = options, list(options.problems.values())
        self.choices = [
            (number, build_degradation(part), problem.weight * share)
            for number, problem in enumerate(problems)
            for part, share in problem.parts()
        ]
        weights = torch.tensor([weight for *_, weight in self.choices])
        self.edges = (weights.cumsum(0) / weights.sum())[:-1]
        self.noise = [problem.noise or options.noise for problem in problems]

    def draw(self, x: Tensor, rng: Rng, step: int) -> Iterator[Drawn]:
        """A share of the steps is all gray, since gray and RGB images cannot be solved as one batch."""
        if random.Random(rng.split("gray", step).salt).random() < self.options.gray:
            x = with_channels(x, 1)
        kinds, errors = rng.on_host().split("problem").uniform(2).unbind(1)
        errors = (errors * len(MODEL_ERRORS) / max(self.options.model_errors, 1e-9)).clamp_max(len(MODEL_ERRORS))
        groups = defaultdict(list)
        for sample, key in enumerate(
            zip(torch.bucketize(kinds.contiguous(), self.edges).tolist(), errors.long().tolist(), strict=True)
        ):
            groups[key].append(sample)
        for (choice, error), samples in groups.items():
            (number, degradation, _), own = self.choices[choice], rng[samples]
            truth = degradation.subject(rows_of(x, samples), own)
            low, high = map(math.log, self.noise[number])
            level = own.split("level").between((low, high), 2).mean(1).exp()  # most often in the middle of the range
            sigma = level / noise_in_rgb(1, gray=truth.shape[1] != 3)
            if error < len(MODEL_ERRORS):
                problem = with_model_error(error, degradation, truth, sigma, own.split("measurement"))
            else:
                problem = degradation.at(noise=sigma)(truth, own.split("measurement"))
            yield Drawn(number, truth, replace(problem, x0=problem.start()), own.split("solver"))
