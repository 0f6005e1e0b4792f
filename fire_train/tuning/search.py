"""The search for where gradient descent starts. It also settles the keys that have no gradient."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from fire_train.config.learned import with_numbers
from fire_train.config.settings import LEAST_NOISE
from fire_train.errors import FireTrainError
from fire_train.methods import together
from fire_train.rng import derive
from fire_train.solvers.fire import FireOptions
from fire_train.tuning.task import Settings, Task

LISTED_SHARE = 0.75  # of the trials; the rest vary the best so far
SPREAD = {"gamma": 0.15}  # of a factor's logarithm
USUAL_SPREAD = 0.5


def listed_starts(task: Task, given: Sequence[Settings] = ()) -> list[Settings]:
    """The bundles' own settings, those `given`, and the solver's usual starts or the values that it names."""
    kind, own = task.method.kind, task.plan().settings
    if issubclass(kind, FireOptions):
        own = [each.learnable(prior) for each, prior in zip(own, task.method.members, strict=True)]
    usual = [list(kind.starts(prior, max(task.noise, LEAST_NOISE))) for prior in task.method.members or (None,)]
    count = max(map(len, usual)) if all(usual) else 0
    starts = [together([kind.check(keys[n % len(keys)]) for keys in usual]) for n in range(count)]
    grid = [dict(zip(kind.searched, values, strict=True)) for values in itertools.product(*kind.searched.values())]
    random.Random(task.budget.seed).shuffle(grid)
    searched = [[each.changed(**keys) for each in own] for keys in ([] if starts else grid)]
    return list(_usable(task, [own, *given, *starts, *searched]))


def _usable(task: Task, candidates: Sequence[Settings]) -> Iterator[Settings]:
    """Under the user's keys, each once. One that contradicts them, or does not suit the problem, is left out."""
    seen = []
    for settings in candidates:
        with suppress(FireTrainError):
            if (typed := task.plan(settings).settings) not in seen:
                seen.append(typed)
                yield typed


def candidate(task: Task, number: int, starts: Sequence[Settings], best: Settings | None) -> Settings:
    """The settings of trial `number`. They follow from the seed and the earlier trials alone."""
    if best is None or number < min(len(starts), math.ceil(LISTED_SHARE * task.budget.trials)):
        return starts[number]
    draw, kind = random.Random(derive(task.budget.seed, "trial", number)), task.method.kind

    def factor(key: str) -> float:
        return math.exp(draw.gauss(0, SPREAD.get(key, USUAL_SPREAD)))

    def near(value: Any, key: str) -> Any:
        if isinstance(value, bool | str):
            return draw.choice(kind.searched[key]) if draw.random() < 0.3 else value
        moved = min(max(value * factor(key), min(kind.searched[key])), max(kind.searched[key]))
        return round(moved) if isinstance(value, int) else float(f"{moved:.3g}")

    keys = {key: near(getattr(best[0], key), key) for key in kind.searched if key not in kind.learned}
    varied = [
        with_numbers(own, {key: torch.tensor(values) * factor(key) for key, values in free.items()}).changed(**keys)
        for own, free in zip(best, task.free_values(best), strict=True)
    ]
    return next(_usable(task, [varied]), best)
