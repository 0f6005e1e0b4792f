"""How a prior's degradation is changed for a solver. FiRe works better with a milder one than training used."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, TypeAdapter

from fire_train.config.degradations import AnyDegradation, DegradationOptions, MeasuredOptions
from fire_train.config.fields import Fraction, Options, as_list
from fire_train.config.layers import overlay
from fire_train.config.operators import MixtureOptions
from fire_train.config.schedules import Scheduled, mapped
from fire_train.errors import FireTrainError

MOST_STRENGTH = 2.0


class DegradationSchedule(Options):
    """What may differ from one iteration to the next."""

    strength: Scheduled[Annotated[float, Field(ge=0, le=MOST_STRENGTH)]] | None = Field(
        None, description="factor on a blur's size, a mask's holes or JPEG's loss of quality"
    )
    noise: Scheduled[Fraction] | None = Field(None, description="standard deviation of the noise that is added")
    level: Scheduled[Fraction] | None = Field(
        None, description="the noise level that the network is told, if not the one that was added"
    )


class _Checked(Options):
    degradation: AnyDegradation


class Override(Options):
    """Any keys of the degradation, and two of its own. `prior.narrowed(**override)` applies it."""

    model_config = ConfigDict(extra="allow")

    condition: bool | None = Field(None, description="degrade with the problem's own operator")
    schedule: DegradationSchedule = Field(default_factory=DegradationSchedule)

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    @property
    def changes(self) -> dict[str, Any]:
        """The degradation's own keys."""
        return dict(self.model_extra or {})

    def plain(self) -> dict[str, Any]:
        return {key: value for key, value in super().plain().items() if value != {}}

    def keys(self) -> list[str]:
        return list(self.plain())

    def __getitem__(self, key: str) -> Any:
        return self.plain()[key]

    def applied(self, trained: DegradationOptions, under: str = "") -> DegradationOptions:
        """Naming one part of a mixture keeps that part alone."""
        keys = self.changes
        if self.condition or isinstance(trained, MeasuredOptions):
            noise = trained.noise if any(trained.noise) else max(part.noise for part in trained.leaves())
            return MeasuredOptions.check({"noise": noise, **keys}, under)
        if not keys:
            return trained
        base = trained.plain()
        for part in trained.leaves():
            if isinstance(trained, MixtureOptions) and part.name == keys.get("name"):
                base = {**part.plain(), "noise": max(part.noise, trained.noise)}
        return _Checked.check({"degradation": overlay(base, keys)}, under).degradation

    def then(self, typed: "Override", trained: DegradationOptions) -> "Override":
        """This stored override under the user's. What the user sets ends the stored schedule of it.

        Asking for another operator also ends the stored conditioning.
        """
        own, keys = self.model_copy(update={"condition": None}), typed.changes
        operator = keys.keys() - {"noise"}
        if typed.condition and operator:
            raise FireTrainError(
                f"A conditioned prior degrades with the problem's operator, so it has no {min(operator)} to set."
            )
        condition = self.condition and not operator if typed.condition is None else typed.condition
        if condition:
            changes = {key: value for key, value in {**own.changes, **keys}.items() if key == "noise"}
        else:
            changes = _Checked.check({"degradation": typed.applied(own.applied(trained))}).degradation.plain()
            changes = changes if keys else own.changes
        sets_noise = "noise" in keys or ("sigma" in keys and changes.get("name") == "noise")
        ended = {"strength": operator or condition, "noise": sets_noise, "level": sets_noise}
        kept = {key: value for key, value in self.schedule if not ended[key]}
        schedule = {**kept, **typed.schedule.plain()}
        return Override.check({**changes, "condition": condition or None, "schedule": schedule}, "degradation")

    def scaled(self, ratio: float, told: float) -> Self:
        """For `ratio` times the problem's noise, with the network told `told` times the level.

        A conditioned prior adds noise in step with the problem's.
        """
        added = ratio if self.condition else 1
        noise = {"noise": min(float(as_list(self["noise"])[-1]) * added, 1)} if "noise" in self.changes else {}
        schedule = {
            "noise": mapped(self.schedule.noise, lambda value: min(value * added, 1)),
            "level": mapped(self.schedule.level, lambda value: min(value * told, 1)),
        }
        keys = noise if self.condition else {}
        return self.model_copy(update={**keys, "schedule": self.schedule.model_copy(update=schedule)})

    def within(self, trained: DegradationOptions, under: str) -> "Override":
        """The part of a recipe's override that suits what was really trained, which the user may have changed.

        A prior must never be asked to undo a kind or a strength of degradation that it has not seen, so `condition`
        holds only where the kind that `name` gives was trained.
        """
        keys, condition = self.changes, self.condition
        name = keys.get("name", trained.name)
        if name not in (trained.name, *(part.name for part in trained.leaves())):
            name, keys, condition = trained.name, {key: keys[key] for key in keys if key == "noise"}, False
        seen = narrow(trained, {"name": name})
        if condition and not any(seen.noise):  # a mixture whose parts each bring their own
            lows, highs = zip(*(part.noise for part in seen.leaves()), strict=True)
            seen = seen.model_copy(update={"noise": (min(lows), max(highs))})
        fitted: dict[str, Any] = {**keys, "name": name}
        for key in keys:
            if isinstance(bounds := getattr(seen, key, None), tuple):
                wanted = TypeAdapter(list[float]).validate_python(as_list(keys[key]))
                fitted[key] = [min(max(value, bounds[0]), bounds[1]) for value in (wanted[0], wanted[-1])]
        result = narrow(trained, fitted, under).plain()
        if condition:
            return Override.check({"condition": True, "noise": result["noise"][1], "schedule": self.schedule})
        return Override.check({**{key: result.get(key, fitted[key]) for key in fitted}, "schedule": self.schedule})


def narrow(trained: DegradationOptions, keys: dict[str, Any], under: str = "") -> DegradationOptions:
    """`trained` with some keys changed."""
    return Override.check(keys, under).applied(trained, under)
