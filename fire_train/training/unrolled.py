"""`objective=solver`: FiRe's own iterations with gradients, and the schedules that are learned with the network."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fire_train.config.learned import learned_values, with_numbers, with_tensors
from fire_train.config.problems import STANDARD_NOISE, with_lenders
from fire_train.config.settings import LEAST_NOISE, Stored, lookup
from fire_train.config.training import Phase
from fire_train.config.unrolling import UnrollOptions
from fire_train.evaluation.scoring import comparable
from fire_train.methods import run_solver
from fire_train.networks.planes import to_visible
from fire_train.prior import Prior
from fire_train.rng import Rng
from fire_train.solvers.fire import FireOptions
from fire_train.training.problems import Drawn, ProblemSampler, Stacked

# The three stored noise levels share one factor, and the outer two have one more each, so that rare levels learn too.
SHARING = ((1.0, 1.0, 0.0), (1.0, 0.0, 0.0), (1.0, 0.0, 1.0))


class Unrolled(nn.Module):
    """Its parameters are the logarithms of factors on the first settings, by problem, noise level and iteration.

    Between its three noise levels it interpolates as a bundle does, so the bundle gives what was trained.
    """

    def __init__(self, prior: Prior, options: UnrollOptions) -> None:
        super().__init__()
        self.names, self.calls, self.sampler = list(options.problems), options.calls, ProblemSampler(options)
        self.levels = [_levels(*bounds) for bounds in self.sampler.noise]
        self.first = _first_settings(prior, self.names, self.levels, options)
        self.terms = [prior.narrowed(**self.first[0][0].degradation)]  # in a list, so that its weights are not ours
        self.starts = learned_values(self.first[0][0])
        values = [[list(learned_values(each).values()) for each in problem] for problem in self.first]
        self.start_values: Tensor
        self.log_levels: Tensor
        self.sharing: Tensor
        self.register_buffer("start_values", torch.tensor(values), persistent=False)  # (problems, 3, keys, iterations)
        self.register_buffer("log_levels", torch.tensor(self.levels).log(), persistent=False)
        self.register_buffer("sharing", torch.tensor(SHARING), persistent=False)
        self.logs = nn.Parameter(torch.zeros_like(self.start_values))

    def values(self, calls: int) -> Tensor:
        """For fewer calls than the last stage's, the schedules are squeezed. The first data step stays as it is."""
        logs = torch.einsum("ab,pbki->paki", self.sharing, self.logs) + self.start_values.clamp_min(1e-30).log()
        if calls == self.calls:
            return logs
        # lam leads to the next iteration's call, and the other keys belong to their own.
        lam, others = logs[:, :, :1, :-1], logs[:, :, 1:, 1:]
        lam, others = (
            functional.interpolate(part.flatten(0, 1), calls, mode="linear", align_corners=True).unflatten(0, (-1, 3))
            for part in (lam, others)
        )
        return torch.cat([torch.cat([lam, lam[..., -1:]], 3), torch.cat([logs[:, :, 1:, :1], others], 3)], 2)

    def forward(self, x: Tensor, rng: Rng, step: int, phase: Phase) -> list[tuple[Tensor, Tensor]]:
        """Results and their truths, for each shape of image."""
        alike = defaultdict(list)
        for drawn in self.sampler.draw(x, rng, step):
            alike[drawn.problem.x0.shape[1:]].append(drawn)  # type: ignore[union-attr]
        return list(self._solve(list(alike.values()), phase.calls, phase.gradient_calls))

    def _solve(self, groups: Sequence[Sequence[Drawn]], calls: int, traced: int) -> Iterator[tuple[Tensor, Tensor]]:
        logs = self.values(calls)
        starts = {key: [*each[:calls], each[-1]] for key, each in self.starts.items()}
        for group in groups:
            values = torch.cat([self._at_noise(logs, drawn) for drawn in group]).exp()
            by_key = dict(zip(starts, values.permute(1, 2, 0)[..., None, None, None], strict=True))
            settings = with_tensors(self.first[0][0].model_copy(update={"iterations": calls + 1}), by_key, starts)
            rng = Rng.joined([drawn.rng for drawn in group])
            problem: Any = Stacked([drawn.problem for drawn in group])
            truth = torch.cat([drawn.truth for drawn in group])
            steps = run_solver([settings], problem, self.terms, rng)
            with torch.no_grad():
                deque(islice(steps, calls + 1 - traced if traced < calls else 0), maxlen=0)
            yield comparable(deque(steps, maxlen=1)[0].u, truth), to_visible(truth)

    def _at_noise(self, logs: Tensor, drawn: Drawn) -> Tensor:
        (low, middle, high), own = self.log_levels[drawn.number], logs[drawn.number]
        noise = drawn.problem.noise_levels().log().view(-1, 1, 1)
        below, above = (((noise - middle) / (end - middle)).clamp(0, 1) for end in (low, high))
        return own[1] + below * (own[0] - own[1]) + above * (own[2] - own[1])

    @torch.no_grad()
    def entries(self, calls: int) -> list[Stored]:
        """The schedules as a bundle stores them."""
        values, template = self.values(calls).exp().cpu(), self.first[0][0].changed(iterations=calls + 1)
        values = torch.where(values > 1e-20, values, 0)
        return [
            Stored(
                problem=name,
                noise=level,
                solver=with_numbers(template, dict(zip(self.starts, own, strict=True))),
                origin="training",
            )
            for name, levels, of_problem in zip(self.names, self.levels, values, strict=True)
            for level, own in zip(levels, of_problem, strict=True)
        ]


def _levels(low: float, high: float) -> list[float]:
    """The range's ends, at least a factor of 2 apart, and the standard level if it lies well between them."""
    low = max(min(low, high / 2), LEAST_NOISE)
    high = max(high, 2 * low)
    return [low, STANDARD_NOISE if 1.5 * low < STANDARD_NOISE < high / 1.5 else math.sqrt(low * high), high]


def _first_settings(
    prior: Prior, names: list[str], levels: list[list[float]], options: UnrollOptions
) -> list[list[Any]]:
    """For each problem and level: what an earlier such run learned, or else a usual start."""

    def earlier(name: str, level: float) -> Any:
        found = lookup(prior.stored, "fire", with_lenders(name), level)
        return found and found.solver.changed(iterations=options.calls + 1)

    def usual(level: float) -> Any:
        """Where no gradient could put its strength right, the degradation is the recipe's milder one."""
        first = FireOptions.check(next(FireOptions.starts(prior, level, options.calls + 1)))
        mild = lookup([entry for entry in prior.stored if entry.origin == "recipe"], "fire", ["blur"], level)
        if first.degradation.applied(prior.degradation.options).smooth or not mild:
            return first
        return first.changed(degradation=cast(FireOptions, mild.solver).degradation.changes)

    def form(settings: Any) -> Any:
        zeros = {key: [value == 0 for value in values] for key, values in learned_values(settings).items()}
        return (
            settings.output,
            settings.average,
            settings.shift,
            settings.degradation.applied(prior.degradation.options),
            zeros,
        )

    wanted = form(usual(STANDARD_NOISE))
    return [
        [own if (own := earlier(name, level)) and form(own) == wanted else usual(level) for level in own_levels]
        for name, own_levels in zip(names, levels, strict=True)
    ]
