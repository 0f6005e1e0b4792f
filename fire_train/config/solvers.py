"""The keys under `solver`, and the settings that a bundle carries for each problem."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, TypeAdapter

from fire_train.config.degradations import AnyDegradation, DegradationOptions, MeasuredOptions, MixtureOptions
from fire_train.config.fields import Fraction, Many, Options, Whole, as_list
from fire_train.config.layers import overlay
from fire_train.config.problems import STANDARD_NOISE, ProblemName

Iterations = Annotated[Whole, Field(ge=1, le=100_000)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
Gamma = Annotated[float, Field(ge=0, le=100)]
SolverName = Literal["fire", "pnp", "none", "direct", "dpir", "diffpir", "drp", "sharp"]


class FireSettings(Options):
    """How one prior is best used in FiRe-HQS on one problem."""

    lam: Positive = Field(50.0, description="weight of the data term")
    gamma: Gamma = Field(1.0, description="step of the prior")
    iterations: Iterations = 20
    average: bool = True
    shift: bool = False
    output: Literal["x", "u"] = "x"
    degradation: dict[str, JsonValue] = Field({}, description="keys of the prior's degradation to narrow")


class SolverOptions(Options):
    """A key that is left unset comes from the prior's bundle, or else from the solver's defaults."""

    name: SolverName = Field("fire", description="fire, pnp, none, direct, dpir, diffpir, drp or sharp")
    lam: Positive | None = Field(None, description="weight of the data term; DiffPIR's lambda")
    gamma: Many[Gamma] | None = Field(None, description="step of each prior")
    iterations: Iterations | None = Field(None, description="number of iterations")
    average: bool | None = Field(None, description="feed back the running mean of the second half's iterates")
    shift: bool | None = Field(None, description="roll the image at random before the priors")
    output: Literal["x", "u"] | None = Field(None, description="which iterate is the result")
    step: Positive | None = Field(None, description="ShaRP's step size")
    tau: Positive | None = Field(None, description="ShaRP's weight of the prior")
    mu: Positive | None = Field(None, description="DRP's weight of the prior")
    stages: Many[Iterations] | None = Field(None, description="DRP's iterations with each prior in turn")
    cg_iterations: Iterations | None = Field(None, description="DRP's conjugate-gradient steps")
    zeta: Annotated[float, Field(ge=0, le=1)] | None = Field(None, description="DiffPIR's share of fresh noise")
    data_weight: Positive | None = Field(None, description="factor on DPIR's weight of the data term")


_HQS_KEYS = ("lam", "gamma", "iterations", "average", "shift", "output")
SOLVER_KEYS: dict[str, tuple[str, ...]] = {
    "fire": _HQS_KEYS,
    "pnp": _HQS_KEYS,
    "none": (),
    "direct": (),
    "dpir": ("data_weight",),
    "diffpir": ("lam", "iterations", "zeta"),
    "drp": ("gamma", "iterations", "stages", "mu", "cg_iterations"),
    "sharp": ("gamma", "iterations", "step", "tau"),
}


def check_keys_are_used(typed: Iterable[SolverOptions], solvers: Iterable[str]) -> None:
    names = list(dict.fromkeys(solvers))
    used = {"name"}.union(*(SOLVER_KEYS[name] for name in names))
    if unused := {key for solver in typed for key in solver.plain()} - used:
        raise ValueError(f"solver.{min(unused)} means nothing to {', '.join(names)}")


class Tuned(Options):
    """What `fire-train tune` found for one prior, problem and solver."""

    problem: ProblemName
    solver: SolverOptions = Field(description="with this prior's gamma alone")
    degradation: dict[str, JsonValue] = {}
    ensemble: list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]] = Field(
        [], max_length=16, description="the sorted digests of the networks that were tuned together"
    )
    noise: Fraction = Field(STANDARD_NOISE, description="the level that the settings are for")
    trials: int = Field(1, ge=1)

    @property
    def purpose(self) -> tuple[str, ...]:
        return self.problem, self.solver.name, *self.ensemble

    def settings(self) -> dict[str, Any]:
        keys = self.solver.model_dump(exclude={"name", "gamma"}, exclude_none=True)
        return {**keys, "gamma": (self.solver.gamma or [1.0])[0], "degradation": self.degradation}


def at_noise(settings: dict[str, Any], noise: float, made_for: float) -> dict[str, Any]:
    """Settings that were made for one level of noise, at another.

    The data term's weight goes as the inverse of the noise's variance. A conditioned prior also adds noise in
    step with the problem's. DPIR and DiffPIR follow the noise by themselves.
    """
    ratio = max(noise, STANDARD_NOISE / 4) / max(made_for, STANDARD_NOISE / 4)
    keys = settings["degradation"]
    if keys.get("condition") and "noise" in keys:
        keys = {**keys, "noise": min(float(as_list(keys["noise"])[-1]) * ratio, 1)}
    powers = {} if "zeta" in settings else {"lam": -2, "tau": 2, "mu": 2}  # DiffPIR has a lam of its own
    scaled = {key: min(settings[key] * ratio**by, 1e9) for key, by in powers.items() if key in settings}
    return {**settings, **scaled, "degradation": keys}


class _Narrowed(Options):
    degradation: AnyDegradation
    condition: bool = False


def narrow(trained: DegradationOptions, keys: dict[str, Any], under: str = "") -> DegradationOptions:
    """`trained` with some keys changed. Naming one part of a mixture keeps that part alone.

    The key `condition` puts the problem's own operator in place of H.
    """
    keys = dict(keys)
    if keys.pop("condition", False) or isinstance(trained, MeasuredOptions):
        noise = trained.noise if any(trained.noise) else max(part.noise for part in trained.leaves())
        return MeasuredOptions.check({"noise": noise, **keys}, under)
    base = trained.plain()
    for part in trained.leaves():
        if isinstance(trained, MixtureOptions) and part.name == keys.get("name"):
            base = {**part.plain(), "noise": max(part.noise, trained.noise)}
    return _Narrowed.check({"degradation": overlay(base, keys)}, under).degradation


def fitted(solvers: dict[ProblemName, FireSettings], trained: DegradationOptions) -> dict[ProblemName, FireSettings]:
    """A recipe's solver settings, kept inside the degradation that the network really knows."""
    return {
        name: each.model_copy(update={"degradation": _within(trained, each.degradation, f"solvers.{name}")})
        for name, each in solvers.items()
    }


def _within(trained: DegradationOptions, keys: dict[str, Any], under: str) -> dict[str, Any]:
    """The part of a recipe's narrowing that suits what was really trained, which the user may have changed.

    A prior must never be asked to undo a kind or a strength of degradation that it has not seen, so `condition`
    holds only where the kind that `name` gives was trained.
    """
    keys = dict(keys)
    name = keys.get("name", trained.name)
    condition = _Narrowed.check({"degradation": trained, "condition": keys.pop("condition", False)}, under).condition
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
    narrowed = narrow(trained, fitted, under).plain()
    if condition:
        return {"condition": True, "noise": narrowed["noise"][1]}
    return {key: narrowed.get(key, fitted[key]) for key in fitted}
