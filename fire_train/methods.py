"""A method is priors and a solver. For one cell it becomes a plan, with every setting decided."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from fire_train import __version__
from fire_train.cells import Cell
from fire_train.config.degradations import check_pair
from fire_train.config.evaluation import MethodOptions, PriorOptions
from fire_train.config.fields import as_list
from fire_train.config.problems import STANDARD_NOISE, ProblemOptions, check_grid
from fire_train.config.schedules import blended, mapped, per_iteration
from fire_train.config.settings import LEAST_NOISE, Resolved, Stored, lookup, resolve
from fire_train.config.solvers import DegradingOptions, SolverOptions
from fire_train.errors import FireTrainError
from fire_train.prior import Prior
from fire_train.problem import InverseProblem
from fire_train.registry import DEGRADATIONS, NETWORKS, SOLVERS
from fire_train.rng import Rng
from fire_train.runtime.files import digest_of
from fire_train.solvers import Step

OWN_KEYS = ("name", "gamma", "degradation")  # the solver's function is not given these as they are


def run_solver(settings: Sequence[Any], problem: InverseProblem, priors: Sequence[Prior], rng: Rng) -> Iterator[Step]:
    """`settings` has one entry for each prior, and the first gives the keys that they share."""
    shared, iterations = settings[0], getattr(settings[0], "iterations", 1)
    keys = {
        key: per_iteration(value, iterations) if key in shared.schedules() else value
        for key, value in shared
        if key not in OWN_KEYS
    }
    if isinstance(shared, DegradingOptions):
        keys["gammas"] = [per_iteration(own.gamma, iterations) for own, _ in zip(settings, priors, strict=False)]
        priors = [prior.scheduled(own.degradation.schedule) for own, prior in zip(settings, priors, strict=False)]
    steps = SOLVERS.builders[shared.name](problem, priors, rng=rng, **keys)
    for step in [steps] if isinstance(steps, Tensor) else steps:
        yield Step(step, step) if isinstance(step, Tensor) else step


@dataclass(frozen=True)
class Plan:
    """`source` is the stored entry that its settings come from, if they do."""

    label: str
    cell: Cell
    gray: bool
    settings: list[Any]
    priors: list[Prior]
    source: Stored | None = None

    def steps(self, problem: InverseProblem, rng: Rng) -> Iterator[Step]:
        return run_solver(self.settings, problem, self.priors, rng)

    def result(self, step: Step) -> Tensor:
        return getattr(step, getattr(self.settings[0], "output", "x"))

    def solve(self, problem: InverseProblem, rng: Rng) -> Tensor:
        return self.result(deque(self.steps(problem, rng), maxlen=1)[0])

    @property
    def solver(self) -> str:
        return self.settings[0].name

    @property
    def iterations(self) -> int:
        return sum(getattr(self.settings[0], "stages", None) or [getattr(self.settings[0], "iterations", 1)])

    @property
    def tuning(self) -> str:
        """What a table says of how its settings were found."""
        if not self.source or self.source.origin == "recipe":
            return "Not tuned"
        if self.source.origin == "training":
            return "With the settings that its training gave"
        level = self.source.model_copy(update={"noise": self.cell.level(self.gray)}).level
        if self.source.level != level:
            return "Tuned at another noise level"
        if not self.source.operators:
            return "Tuned on an operator that the bundle does not record"
        if self.cell.operator not in self.source.operators:
            return "Tuned on another operator"
        budget = {"trial": self.source.trials, "gradient step": self.source.steps}
        return "Tuned in " + " and ".join(f"{n} {unit}{'s' * (n > 1)}" for unit, n in budget.items() if n)

    @cached_property
    def digest(self) -> str:
        """Of all that a result depends on, apart from the image, the seed and the code of a degradation."""
        priors = [
            [p.restorer.digest, p.restorer.options.plain(), p.restorer.precision, p.degradation.options.plain()]
            for p in self.priors
        ]
        degradations = [self.cell.degradation.options, *(prior.degradation.options for prior in self.priors)]
        code = [
            SOLVERS.origin(self.solver),
            *(NETWORKS.origin(prior.restorer.options.name) for prior in self.priors),
            *(DEGRADATIONS.origin(part.name) for options in degradations for part in options.leaves()),
        ]
        cell = [*self.cell.identity, self.cell.operator, degradations[0].photons]
        return digest_of([__version__, code, [each.plain() for each in self.settings], priors, cell])

    def describe(self) -> str:
        def listed(keys: dict[str, Any]) -> list[str]:
            return [
                f"{key} {_text(value)}" for key, value in keys.items() if key not in ("name", "gamma", "degradation")
            ]

        parts = [", ".join([self.solver, *listed(self.settings[0].plain())])]
        for own, prior in zip(self.settings, self.priors, strict=False):
            if isinstance(own, DegradingOptions):
                schedule = listed(own.degradation.schedule.plain())
                parts.append(", ".join([f"gamma {_text(own.gamma)}", prior.degradation.options.describe(), *schedule]))
        return "; ".join(parts)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()


@dataclass(frozen=True)
class Method:
    """`priors` follows `options.prior`, with None for the identity. `missing` says why a method cannot run.

    A solver that takes no network still finds its tuned settings in the first prior's bundle.
    """

    label: str
    options: MethodOptions
    priors: Sequence[Prior | None]
    missing: str | None = None

    @classmethod
    def fire(cls, label: str, priors: Sequence[Prior | None]) -> "Method":
        """FiRe with the priors' own settings."""
        return cls(label, MethodOptions.check({"prior": ["identity"] * len(priors)}), priors)

    @property
    def kind(self) -> Any:
        return self.options.solver.kind

    @property
    def holders(self) -> list[Prior]:
        """The priors in whose bundles its settings are stored."""
        return [prior for prior in self.priors if prior][: None if self.kind.networks[1] else 1]

    @property
    def members(self) -> list[Prior]:
        """The priors whose networks it runs."""
        return self.holders if self.kind.networks[1] else []

    @property
    def ensemble(self) -> list[str]:
        return sorted(prior.restorer.digest for prior in self.members) if self.members[1:] else []

    def plan(self, cell: Cell, gray: bool = False, settings: Sequence[SolverOptions] | None = None) -> Plan:
        """What the user typed, over `settings` or else the stored ones."""
        try:
            self._check_count()
            found = [Resolved(each, None) for each in settings] if settings else self._stored(cell, gray)
            typed = self._typed([each.solver for each in found], cell.name)
            priors = [
                prior.narrowed(**own.degradation) if isinstance(own, DegradingOptions) else prior
                for prior, own in zip(self.members, typed, strict=False)
            ]
            for prior, trained in zip(priors, self.members, strict=True):
                if prior.is_conditioned:
                    check_pair(prior.restorer.options, cell.degradation.options)
                    check_grid(prior.restorer.options, trained.degradation.options, cell.degradation.options)
            typed[0].check_use(priors, cell.degradation.options)
        except FireTrainError as error:
            raise FireTrainError(f"{self.label} on {cell.name}: {error}") from error
        return Plan(self.label, cell, gray, typed, priors, found[0].source)

    def _check_count(self) -> None:
        (fewest, most), name = self.kind.networks, self.options.solver.name
        if most == 1 and len(self.members) != 1:
            raise FireTrainError(f"solver={name} takes exactly one network.")
        if not fewest <= len(self.members) <= most:
            raise FireTrainError(f"solver={name} needs {fewest} to {most} networks, and the identity is none.")

    def _stored(self, cell: Cell, gray: bool) -> list[Resolved]:
        name, noise, problems = self.options.solver.name or "fire", cell.level(gray), cell.problem.names()
        if (like := cell.problem.like) and not any(e.problem == like for prior in self.holders for e in prior.stored):
            ProblemOptions.check({"name": like}, under="problem.like")
        if not self.holders:
            return [Resolved(self.kind.untuned(None, max(noise, LEAST_NOISE) / STANDARD_NOISE), None)]
        if self.members[1:]:
            tuned = [lookup(prior.stored, name, problems, noise, self.ensemble) for prior in self.members]
            if all(tuned):
                return [each for each in tuned if each]
        alone = [resolve(prior.stored, name, problems, noise) for prior in self.holders]
        return [Resolved(each, None) for each in together([each.solver for each in alone])] if alone[1:] else alone

    def _typed(self, stored: Sequence[Any], problem: str) -> list[Any]:
        keys = dict(self.options.keys_on(problem).own)
        gammas = as_list(keys.pop("gamma")) if "gamma" in keys else None
        if gammas and len(self.priors) == 1 and not isinstance(gammas[0], list):
            gammas = [gammas]
        if gammas is not None and len(gammas) != len(self.priors):
            raise FireTrainError(
                f"solver.gamma has {len(gammas)} values for {len(self.priors)} priors. Give one for each."
            )
        schedules = list(gammas or [])
        if issubclass(self.kind, DegradingOptions):
            schedules += [value for prior in self.options.prior for _, value in prior.override.schedule]
        places = [n for n, prior in enumerate(self.priors) if prior] or [0]
        typed = [
            own.with_typed({**keys, "gamma": gammas[n]} if gammas else keys, schedules)
            for own, n in zip(stored, places, strict=False)
        ]
        if not self.members:
            return typed
        asked = [self.options.prior[n] for n in places]
        return [_overridden(*each) for each in zip(typed, self.members, asked, strict=True)]


def _overridden(own: SolverOptions, prior: Prior, asked: PriorOptions) -> SolverOptions:
    if not isinstance(own, DegradingOptions) or not asked.override.keys():
        return own
    return own.changed(degradation=own.degradation.then(asked.override, prior.degradation.options))


def together(alone: Sequence[Any]) -> list[Any]:
    """An ensemble's settings from its members': the geometric mean of the weights, and the most iterations."""
    first, count = alone[0], len(alone)
    shared = {key: value for key, value in first if key not in ("gamma", "degradation")}
    for n, other in enumerate(alone[1:], 2):
        shared |= {key: blended(shared[key], getattr(other, key), 1 / n) for key in first.learned if key in shared}
    if "iterations" in shared:
        shared["iterations"] = max(each.iterations for each in alone)
    if not getattr(first, "shares_gamma", False):
        return [each.changed(**shared) for each in alone]
    return [each.changed(**shared, gamma=mapped(each.gamma, lambda gamma: gamma / count)) for each in alone]
