"""The settings that a bundle stores, and which of them a solver gets on a problem at some noise level."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fire_train.config.degradations import DegradationOptions
from fire_train.config.fields import Fraction, Options, Text
from fire_train.config.problems import STANDARD_NOISE
from fire_train.config.schedules import blended
from fire_train.config.solvers import DegradingOptions, SolverOptions, StoredSolver
from fire_train.registry import SOLVERS

LEAST_NOISE = STANDARD_NOISE / 4  # lower levels count as this one
ORIGINS = ("recipe", "training", "tuning")  # at one noise level, a later one is used in place of an earlier

SYNONYMS = {"motion_blur": "blur"}  # both are a blur by any kernel, so they share their settings

Digest = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


class Stored(Options):
    """One solver's settings for one prior, problem and noise level."""

    problem: Text
    noise: Fraction = Field(STANDARD_NOISE, description="as an RGB network meets it")
    solver: StoredSolver
    origin: Literal["recipe", "training", "tuning"] = "recipe"
    ensemble: list[Digest] = Field([], max_length=16, description="the networks that were tuned together, sorted")
    trials: int | None = Field(None, ge=1, description="of the search")
    steps: int | None = Field(None, ge=0, description="of gradient descent")
    operators: list[Digest] = Field([], max_length=1000, description="those that it was tuned on")

    @property
    def level(self) -> float:
        return float(f"{max(self.noise, LEAST_NOISE):.4g}")

    def serves(self, problem: str) -> bool:
        return SYNONYMS.get(self.problem, self.problem) == SYNONYMS.get(problem, problem)

    @property
    def purpose(self) -> tuple[Any, ...]:
        """A bundle holds one entry for each."""
        return SYNONYMS.get(self.problem, self.problem), self.level, self.solver.name, self.origin, *self.ensemble


class Resolved(NamedTuple):
    solver: SolverOptions
    source: Stored | None
    """The entry at the nearest noise level, if there is any."""


def merged(*lists: Sequence[Stored]) -> list[Stored]:
    """Later entries replace earlier ones of the same purpose."""
    return list({entry.purpose: entry for entries in lists for entry in entries}.values())


def from_recipe(solvers: Mapping[str, SolverOptions], trained: DegradationOptions) -> list[Stored]:
    return [Stored(problem=name, solver=each) for name, each in fitted(solvers, trained).items()]


def fitted(solvers: Mapping[str, SolverOptions], trained: DegradationOptions) -> dict[str, SolverOptions]:
    """A recipe's settings, kept inside the degradation that the network really knows."""
    return {
        name: each.changed(degradation=each.degradation.within(trained, f"solvers.{name}"))
        if isinstance(each, DegradingOptions)
        else each
        for name, each in solvers.items()
    }


def resolve(stored: Sequence[Stored], solver: str, problems: Sequence[str], noise: float) -> Resolved:
    """The settings of one prior by itself. `problems` is the problem's name, then those that it may borrow from.

    A solver with no stored settings starts from the recipe's for FiRe, and so tuning FiRe never changes a baseline.
    """
    if found := lookup(stored, solver, problems, noise):
        return found
    ratio = max(noise, LEAST_NOISE) / STANDARD_NOISE
    recipe = lookup([entry for entry in stored if entry.origin == "recipe"], "fire", problems, noise)
    fire = recipe.solver if recipe else SOLVERS.find("fire").check({}).at_noise(ratio)
    return Resolved(SOLVERS.find(solver).untuned(fire, ratio), None)


def lookup(
    stored: Sequence[Stored], solver: str, problems: Sequence[str], noise: float, ensemble: Sequence[str] = ()
) -> Resolved | None:
    """Between two stored noise levels the settings are interpolated. Elsewhere those of the nearest are scaled."""
    own = [entry for entry in stored if entry.solver.name == solver and entry.ensemble == list(ensemble)]
    problem = next((name for name in problems if any(entry.serves(name) for entry in own)), "")
    ranked = sorted((entry for entry in own if entry.serves(problem)), key=lambda entry: ORIGINS.index(entry.origin))
    if any(entry.origin == "training" for entry in ranked):  # the recipe's were only where training began
        ranked = [entry for entry in ranked if entry.origin != "recipe"]
    if not (entries := list({entry.level: entry for entry in ranked}.values())):
        return None
    noise = max(noise, LEAST_NOISE)

    def distance(entry: Stored) -> float:
        return math.log(noise / max(entry.noise, LEAST_NOISE))

    nearest = min(entries, key=lambda entry: abs(distance(entry)))
    opposite = [entry for entry in entries if distance(entry) * distance(nearest) < 0]
    if other := min(opposite, key=lambda entry: abs(distance(entry)), default=None):
        share = distance(nearest) / (distance(nearest) - distance(other))
        if (between := _between(nearest.solver.plain(), other.solver.plain(), share)) is not None:
            return Resolved(nearest.solver.check(between), nearest)
    return Resolved(nearest.solver.at_noise(noise / max(nearest.noise, LEAST_NOISE)), nearest)


def _between(first: Any, second: Any, share: float) -> Any:
    """None unless the two differ in their real numbers alone."""
    if first == second:
        return first
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        values = {key: _between(first[key], second[key], share) for key in first}
        return None if None in values.values() else values
    numbers = [value if isinstance(value, list) else [value] for value in (first, second)]
    if len(numbers[0]) != len(numbers[1]) or not all(isinstance(n, float) for part in numbers for n in part):
        return None
    return blended(first, second, share) if all((a > 0) == (b > 0) for a, b in zip(*numbers, strict=True)) else None
