"""FiRe-HQS: Algorithm 1 of Terris, Kamilov and Moreau, CVPR 2025."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field

from fire_train.config.fields import as_list
from fire_train.config.schedules import Scheduled, mapped, per_iteration
from fire_train.config.solvers import DegradingOptions, Iterations, Positive, SolverOptions
from fire_train.errors import FireTrainError
from fire_train.registry import SOLVERS
from fire_train.solvers import Step

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from fire_train.config.degradations import DegradationOptions
    from fire_train.prior import Prior
    from fire_train.problem import InverseProblem
    from fire_train.rng import Rng


TUNED_ITERATIONS = 8
STARTS = ((0.3, 0.3, 0.8, 3), (0.1, 0.6, 0.8, 1), (0.6, 0.1, 0.5, 1), (0.5, 0.6, 0.4, 0.3))
"""Where tuning begins: the strength, the noise as a share of the most trained, gamma, and a factor on lam."""


class FireOptions(DegradingOptions):
    networks: ClassVar[tuple[int, int]] = (0, 16)
    learned: ClassVar[tuple[str, ...]] = ("lam", "gamma", "degradation")
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {"output": ("u", "x")}
    noise_powers: ClassVar[Mapping[str, float]] = {"lam": -2}

    name: str = "fire"
    lam: Scheduled[Positive] = Field(50.0, description="weight of the data term")
    iterations: Iterations = Field(20, description="number of iterations")
    average: bool = Field(True, description="feed back the running mean of the second half's iterates")
    shift: bool = Field(False, description="roll the image at random before the priors")
    output: Literal["x", "u"] = Field("x", description="which iterate is the result")

    @classmethod
    def untuned(cls, recipe: SolverOptions | None, ratio: float) -> Self:
        return cls.check({**dict(recipe), "name": cls.model_fields["name"].default} if recipe else {"iterations": 60})

    @classmethod
    def starts(cls, prior: Prior | None, noise: float, iterations: int = TUNED_ITERATIONS) -> Iterator[dict[str, Any]]:
        """Schedules that begin with a data step alone, since gamma is 0 there, and end with the priors' step."""
        assert prior is not None
        falling = [0.5 ** (2 * k / max(iterations - 2, 1)) for k in range(iterations - 1)]

        def keys(lam: list[float], gamma: float, **degradation: Any) -> dict[str, Any]:
            plain = {"iterations": iterations, "average": False, "shift": False, "output": "u"}
            gammas = [0.0, *[gamma] * (iterations - 1)]
            return {**plain, "lam": [*lam, lam[-1]], "gamma": gammas, "degradation": degradation}

        parts = {part.name: part for part in prior.degradation.options.leaves()}
        if prior.restorer.options.side_input == "noise_level" and "noise" in parts:
            for first, weight in ((0.1, 2), (0.1, 10), (0.25, 2), (0.25, 30)):
                levels = [min(first * (noise / 0.01) ** 0.5 * share, 1) for share in falling]
                lam = [weight * (level / noise) ** 2 for level in levels]
                yield keys(lam, 1, name="noise", noise=0, schedule={"level": [levels[0], *levels]})
        most = max(part.noise[1] for part in (prior.degradation.options, *parts.values()))
        for strength, added, gamma, factor in STARTS:
            lam = [factor * 30 * gamma * (0.01 / noise) ** 2 * share for share in falling]
            schedule = {"noise": [added * most * share for share in (1, *falling)]} if most else {}
            for name, part in parts.items():
                yield keys(lam, gamma, **part.strongest(), name=name, schedule={**schedule, "strength": strength})
            if prior.restorer.options.input == "inverse":
                yield keys([10 * each for each in lam], gamma, condition=True, schedule={"noise": added * noise})

    def learnable(self, prior: Prior) -> Self:
        """Nearly the same settings in at most 8 iterations, with a schedule for all that a gradient can reach.

        Fewer iterations take longer steps. lam grows with gamma, which keeps the fixed point where it was.
        """
        iterations = min(self.iterations, TUNED_ITERATIONS)
        longer = max(min(self.iterations / iterations, 1 / max(*as_list(self.gamma), 1e-9)), 1)
        steps = {key: mapped(getattr(self, key), lambda value: value * longer) for key in ("lam", "gamma")}
        steady = self.steady(self.degradation.applied(prior.degradation.options))
        schedule = {**steady.get("schedule", {}), **self.degradation.schedule.plain()}
        degradation = {**self.degradation, **steady, "schedule": schedule}
        return self.changed(iterations=iterations, average=False, degradation=degradation, **steps)

    def steady(self, drawn: DegradationOptions) -> dict[str, Any]:
        """Keys that put a schedule at the middle of each range, in place of a draw from it."""
        noise = {"noise": fmean(drawn.noise)} if any(drawn.noise) else {}
        bounds = getattr(drawn, drawn.strength_key or "", (0, 0))
        if not (drawn.smooth and bounds[1]) or self.degradation.schedule.strength is not None:
            return {"schedule": noise}
        return {**drawn.strongest(), "schedule": {**noise, "strength": fmean(bounds) / bounds[1]}}


@SOLVERS.register(FireOptions)
def fire_hqs(
    problem: InverseProblem,
    priors: Sequence[Prior],
    *,
    lam: Scheduled[float],
    gammas: Sequence[Scheduled[float]],
    iterations: int,
    average: bool = False,
    shift: bool = False,
    output: Literal["x", "u"] = "x",
    rng: Rng | Generator | None = None,
    x0: Tensor | None = None,
) -> Iterator[Step]:
    """Yield every iterate. With no priors, this is the identity prior.

    `lam` and each gamma are a number or a schedule. Gradients flow to them, and to any weights that ask for one.
    `average` and `shift` are the two ways in which the authors' published loop differs from Algorithm 1.
    With `output="u"` the last data step is left out, since nothing would use it.
    """
    from fire_train.rng import Rng

    if len(gammas) != len(priors):
        raise FireTrainError(f"Give one gamma for each prior: there are {len(gammas)} for {len(priors)}.")
    x = problem.start() if x0 is None else x0
    lams, *weights = (per_iteration(value, iterations) for value in (lam, *gammas))
    terms = [prior.through(problem, iterations, remember=not shift) for prior in priors]
    rng, mean, first_averaged = Rng.for_batch(rng, x), x, iterations - iterations // 2
    for k in range(iterations):
        offset = _offset(x, rng.split("shift", k)) if shift and k < iterations - 1 else None
        u = x
        for n, (term, gamma) in enumerate(zip(terms, weights, strict=True)):
            if not isinstance(gamma[k], int | float) or gamma[k]:
                u = u - gamma[k] * (x - _shifted(term[k], x, rng.split(k, n), offset))  # lines 5, 6 and 8
        x = u if output == "u" and k == iterations - 1 else problem.prox(u, lams[k])  # line 9
        if average and k >= first_averaged:
            x = mean = mean.lerp(x, 1 / (k - first_averaged + 1))
        yield Step(x, u)


def _offset(x: Tensor, rng: Rng) -> tuple[int, int]:
    """Up to a tenth of the size. It is the same for all images, so that the host can draw it."""
    draw, (rows, columns) = random.Random(rng.salt), (side // 10 for side in x.shape[-2:])
    return draw.randint(-rows, rows), draw.randint(-columns, columns)


def _shifted(prior: Prior, x: Tensor, rng: Rng, offset: tuple[int, int] | None) -> Tensor:
    if offset is None or prior.is_conditioned:  # the problem's own mask must stay on its pixels
        return prior(x, rng)
    return prior(x.roll(offset, (-2, -1)), rng).roll((-offset[0], -offset[1]), (-2, -1))
