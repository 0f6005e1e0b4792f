"""What the options of all solvers share. A solver's own are in its file under `solvers/`.

An instance is the one form that settings have: recipes, bundles, `tune` and the solver itself all use it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, Field, SerializeAsAny, model_validator

from fire_train.config.fields import Options, Whole, as_list
from fire_train.config.overrides import Override
from fire_train.config.schedules import Scheduled, is_scheduled, mapped
from fire_train.errors import FireTrainError, nearest
from fire_train.registry import SOLVERS

if TYPE_CHECKING:
    from fire_train.config.degradations import DegradationOptions
    from fire_train.prior import Prior

Iterations = Annotated[Whole, Field(ge=1, le=100_000)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
Gamma = Annotated[float, Field(ge=0, le=100)]

LEVEL_POWER = 0.75  # of the noise, in the level that a network is told; the solver's weights follow the rest


class SolverOptions(Options):
    """A plug-in's options derive from this. The class variables say how the commands treat the solver."""

    networks: ClassVar[tuple[int, int]] = (0, 0)
    """The fewest and the most networks that it takes."""
    learned: ClassVar[tuple[str, ...]] = ()
    """The positive keys that `tune` learns by gradient. `degradation` stands for its strength and noise."""
    searched: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """The values that `tune` tries for keys with no gradient, or as starts for those with one."""
    noise_powers: ClassVar[Mapping[str, float]] = {}
    """A key with the power p is multiplied by r^p when the noise is r times what the settings were made for."""
    meaning: ClassVar[str] = ""
    """What a table's caption says of its row."""
    batches: ClassVar[bool] = True
    """Whether an image's result is the same in any batch."""

    name: str

    @classmethod
    def untuned(cls, recipe: "SolverOptions | None", ratio: float) -> Self:
        """The settings when a bundle stores none, at `ratio` times the standard noise.

        `recipe` is what the prior's recipe gives FiRe at that noise, and None without a prior.
        """
        return cls.check({}).at_noise(ratio)

    @classmethod
    def starts(cls, prior: "Prior | None", noise: float) -> Iterator[dict[str, Any]]:
        """Keys that `tune` tries first, for one prior at this noise."""
        return iter(())

    def check_use(self, priors: Sequence["Prior"], measured: "DegradationOptions") -> None:
        """Raise FireTrainError if the solver cannot work with these priors, or on this operator."""

    def changed(self, **keys: Any) -> Self:
        """A checked copy."""
        return self.check({**dict(self), **keys}, under="solver")

    def with_typed(self, typed: dict[str, Any], others: Sequence[Any] = ()) -> Self:
        """Under the user's keys. A typed schedule sets the iterations, and stored ones are stretched to it.

        `others` are further typed values that may be schedules: those of the other priors, and of the degradations.
        """
        options = self.changed(**typed)
        own = (getattr(options, key) for key in options.schedules() if key in typed)
        lengths = {len(as_list(value)) for value in (*own, *others)} - {1}
        if lengths and "iterations" in self.key_names() and "iterations" not in typed:
            options = options.changed(iterations=max(lengths))
        if wrong := lengths - {count := getattr(options, "iterations", 1)}:
            raise FireTrainError(
                f"A schedule needs a value for each of the {count} iterations, but one has {min(wrong)}."
            )
        return options

    def schedules(self) -> list[str]:
        """The keys that may hold a value for each iteration."""
        return [name for name, field in type(self).model_fields.items() if is_scheduled(field)]

    def at_noise(self, ratio: float) -> Self:
        """For `ratio` times the noise that these settings were made for."""
        keys = {
            key: mapped(getattr(self, key), lambda value, power=power: min(value * ratio**power, 1e9))
            for key, power in self.noise_powers.items()
        }
        return self.model_copy(update=keys)


class DegradingOptions(SolverOptions):
    """For a solver that applies each prior's degradation. `gamma` and `degradation` are one prior's own."""

    networks: ClassVar[tuple[int, int]] = (1, 16)
    shares_gamma: ClassVar[bool] = True
    """Whether the priors' steps add up, so that the members of an ensemble divide their gammas."""

    gamma: Scheduled[Gamma] = Field(1.0, description="step of each prior")
    degradation: Override = Field(default_factory=Override)

    def at_noise(self, ratio: float) -> Self:
        told = ratio**LEVEL_POWER if self.degradation.schedule.level else 1
        return super().at_noise(ratio / told).model_copy(update={"degradation": self.degradation.scaled(ratio, told)})


class SolverKeys(Options):
    """A solver's name and the keys that the user typed for it. The rest comes from the bundle, or the defaults."""

    model_config = ConfigDict(extra="allow")

    name: str | None = Field(None, description="fire, or another of those listed below")

    @property
    def kind(self) -> Any:
        return SOLVERS.find(self.name or "fire")

    @property
    def typed(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    @property
    def own(self) -> dict[str, Any]:
        """The typed keys that this solver has. The others were meant for another in the list."""
        return {key: value for key, value in self.typed.items() if key in keys_of_solver(self.kind)}

    @model_validator(mode="after")
    def _readable(self) -> Self:
        self.kind.check({key: value for key, value in self.own.items() if key != "gamma"}, under="solver")
        return self


def keys_of_solver(kind: Any) -> list[str]:
    """The keys that can be typed under `solver`. A degradation is changed under `prior`."""
    return [key for key in kind.key_names() if key not in ("name", "degradation")]


def check_keys_are_used(typed: Sequence[SolverKeys], solvers: Sequence[SolverKeys]) -> None:
    kinds = {solver.name or "fire": solver.kind for solver in solvers}
    used = list(dict.fromkeys(key for kind in kinds.values() for key in keys_of_solver(kind)))
    if unused := {key for solver in typed for key in solver.typed} - set(used):
        known = f" Its keys are {', '.join(used)}" if used else " It has no keys"
        if used and not any(min(unused) in kind.key_names() for kind in SOLVERS.options.values()):
            known = f" Did you mean solver.{nearest(min(unused), used)}?"
        raise ValueError(f"solver.{min(unused)} means nothing to {', '.join(kinds)}.{known}")
    for solver in typed:
        for key in solver.typed.keys() - solver.own.keys():
            if not any(other.own.get(key) == solver.typed[key] for other in solvers):
                raise ValueError(f"solver.{key} means nothing to {solver.name or 'fire'}")


class AbsentSolver(SolverOptions):
    """The stored settings of a plug-in that is not loaded. They are kept as they are."""

    model_config = ConfigDict(extra="allow")


def _named(absent: bool) -> BeforeValidator:
    def choose(values: Any) -> Any:
        if not isinstance(values, dict | str):
            return values
        name = str(values.get("name", "fire")) if isinstance(values, dict) else values
        return (AbsentSolver if absent and not SOLVERS.knows(name) else SOLVERS.find(name)).model_validate(values)

    return BeforeValidator(choose)


AnySolver = Annotated[SerializeAsAny[SolverOptions], _named(absent=False)]
StoredSolver = Annotated[SerializeAsAny[SolverOptions], _named(absent=True)]
