"""The numbers in a solver's settings that have a gradient. Each is learned as a factor, so a zero stays zero."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from fire_train.config.fields import as_list
from fire_train.config.overrides import MOST_STRENGTH
from fire_train.config.schedules import per_iteration

if TYPE_CHECKING:
    from torch import Tensor

SCHEDULE = "schedule."
HIGHEST = {"gamma": 4.0, "schedule.strength": MOST_STRENGTH, "schedule.noise": 1.0, "schedule.level": 1.0}


def learned_values(options: Any, fixed: Collection[str] = ()) -> dict[str, list[float]]:
    """By key, with a value for each iteration where the key can be a schedule."""
    iterations = getattr(options, "iterations", 1)
    values = {
        key: per_iteration(getattr(options, key), iterations if key in options.schedules() else 1)
        for key in options.learned
        if key != "degradation"
    }
    for key, value in options.degradation.schedule if "degradation" in options.learned else ():
        if value is not None:
            values[SCHEDULE + key] = per_iteration(value, iterations)
    return {key: each for key, each in values.items() if key not in fixed and any(each)}


def bounded(key: str, values: Tensor) -> Tensor:
    return values.clamp(max=HIGHEST.get(key, 1e9))


def with_values(options: Any, values: dict[str, list[Any]]) -> Any:
    """`options` with other values, which may be tensors. They are not checked."""
    own = {key: each if each[1:] else each[0] for key, each in values.items()}
    if schedule := {key.removeprefix(SCHEDULE): own.pop(key) for key in list(own) if key.startswith(SCHEDULE)}:
        changed = options.degradation.schedule.model_copy(update=schedule)
        own["degradation"] = options.degradation.model_copy(update={"schedule": changed})
    return options.model_copy(update=own)


def with_tensors(options: Any, values: dict[str, Tensor], starts: dict[str, list[float]]) -> Any:
    """Each tensor's first axis counts the iterations. A zero stays a plain number, so that a solver can skip work."""
    pairs = {key: zip(bounded(key, values[key]).unbind(), starts[key], strict=True) for key in values}
    return with_values(
        options, {key: [value if start else 0.0 for value, start in each] for key, each in pairs.items()}
    )


def with_numbers(options: Any, values: dict[str, Tensor]) -> Any:
    """As they are stored: checked, and rounded to four digits."""
    numbers = {key: [float(f"{n:.4g}") for n in as_list(bounded(key, each).tolist())] for key, each in values.items()}
    return options.check(with_values(options, numbers).plain())
