"""The keys of `eval` and `diagnose`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fire_train.config.fields import Location, Many, Options, Seed, Whole, absolute
from fire_train.config.machine import MachineOptions
from fire_train.config.overrides import Override
from fire_train.config.problems import FOUR_PROBLEMS, Problems, known_problem
from fire_train.config.solvers import DegradingOptions, Iterations, SolverKeys, check_keys_are_used

DEFAULT_PRIOR = "unet_general"


def _prior_name(text: str) -> str:
    """A bare word that is no file stays a word: it may be a shipped or published prior, or a key of `bundles`."""
    is_word = text == "identity" or (text.isidentifier() and not Path(text).is_file())
    return text if is_word or text.startswith("hf://") else absolute(text)


def _border(value: Any) -> Any:
    if value != "scale_squared" and not str(value).isdecimal():
        raise ValueError(f"expected a number of pixels or scale_squared, but found {value!r}")
    return value


class PriorOptions(Options):
    name: Annotated[str, AfterValidator(_prior_name)] = Field(
        DEFAULT_PRIOR, description="a bundle, identity, or a published prior"
    )
    degradation: Annotated[
        Override, BeforeValidator(lambda keys: {"name": keys} if isinstance(keys, str) else keys)
    ] = Field(default_factory=Override, description="keys of the prior's degradation to change, such as sigma or noise")
    condition: bool | None = Field(None, description="degrade with the problem's own operator")

    @model_validator(mode="after")
    def _one_answer(self) -> Self:
        if {self.condition, self.degradation.condition} == {True, False}:
            raise ValueError("condition and degradation.condition contradict each other. Give one of them")
        return self

    @property
    def override(self) -> Override:
        return self.degradation.model_copy(update={} if self.condition is None else {"condition": self.condition})

    @property
    def label(self) -> str:
        path = Path(self.name)
        in_a_run = path.stem in ("prior", "prior-tuned")
        name = path.parent.name + path.stem.removeprefix("prior") if in_a_run else path.stem
        return name + " (conditioned)" * bool(self.override.condition)


def check_keys_reach_a_solver(priors: list[PriorOptions], typed: list[SolverKeys], solvers: list[SolverKeys]) -> None:
    check_keys_are_used(typed, solvers)
    changed = {prior.name for prior in priors if prior.override.keys()}
    if changed == {"identity"}:
        raise ValueError("the identity has no degradation to change or condition")
    if changed and not any(issubclass(solver.kind, DegradingOptions) for solver in solvers):
        names = ", ".join(solver.name or "fire" for solver in solvers)
        raise ValueError(f"solver={names} applies no degradation, so a prior has none to change or condition")


class MethodOptions(Options):
    """One row of a table."""

    prior: Many[PriorOptions] = Field(default_factory=lambda: [PriorOptions.check({})], min_length=1, max_length=16)
    solver: SolverKeys = Field(default_factory=SolverKeys)
    per_problem: dict[str, dict[str, Any]] = {}
    paper: dict[str, float] = {}

    def keys_on(self, problem: str) -> SolverKeys:
        return SolverKeys.check({**self.solver.plain(), **self.per_problem.get(problem, {})}, "solver")

    def check_keys(self, problems: Collection[str] = ()) -> None:
        for name in {*self.per_problem, *self.paper}.difference(problems):
            known_problem(name)
        if any("name" in keys for keys in self.per_problem.values()):
            raise ValueError(
                "per_problem changes a solver's keys, not its name. Make another solver a method of its own"
            )
        check_keys_reach_a_solver(self.prior, [self.solver, *map(self.keys_on, self.per_problem)], [self.solver])


class OnImages(MachineOptions):
    images: Many[Location] = Field(min_length=1, description="folders or files of clean images")
    problem: Problems = Field(min_length=1, description="one problem or a list")
    prior: Many[PriorOptions] = Field(
        [],
        max_length=16,
        description=f"a bundle, identity, a published prior, or a list: an ensemble ({DEFAULT_PRIOR})",
    )
    solver: Many[SolverKeys] = Field(min_length=1, description="one solver, or a list: a row each")

    @property
    def priors(self) -> list[PriorOptions]:
        return self.prior or [PriorOptions.check({})]


class EvalConfig(OnImages):
    recipe: str | None = Field(None, description="table1, table2, levin, usrnet or a YAML file")
    out: Location = Field(description="the evaluation's folder: runs/eval, or runs/RECIPE")
    seed: Many[Seed] = Field(
        [0], min_length=1, max_length=1000, description="one seed or a list; each is a new measurement"
    )
    lpips: bool = Field(False, description="also score LPIPS, which downloads AlexNet")
    clamp: bool = Field(True, description="clamp results to [0, 1] before scoring")
    quantize: bool = Field(False, description="round results to 8 bits before scoring")
    y_channel: bool = Field(False, description="score luma alone")
    border: Annotated[int | Literal["scale_squared"], BeforeValidator(_border)] = Field(
        0, description="pixels left out of the scores on each side, or scale_squared"
    )
    crop: Many[Annotated[Whole, Field(ge=0)]] | None = Field(
        None, min_length=3, max_length=3, description="[left,top,side] of the square that the report shows"
    )
    baseline: str | None = Field(None, description="the method that the others are compared with: the first")
    methods: dict[str, MethodOptions] = Field({}, description="named rows, each with its prior and solver")
    bundles: dict[str, Location] = Field({}, description="short names for the bundles that methods use")
    paper_note: str | None = Field(None, description="what the methods' `paper` figures were measured on")
    needs: Many[str] = Field([], description="keys of problem that a recipe's user must give, such as kernel")

    @model_validator(mode="after")
    def _rows_make_sense(self) -> Self:
        for label, method in self.methods.items():
            try:
                method.check_keys([problem.name for problem in self.problem])
            except ValueError as error:
                raise ValueError(f"methods.{label}: {error}") from None
        rows = self.rows()
        if missing := [key for key in self.needs if not any(key in problem.given for problem in self.problem)]:
            raise ValueError(f"This table needs problem.{missing[0]}: add problem.{missing[0]}=FILE")
        if self.crop and not self.crop[2]:
            raise ValueError("crop is [left,top,side], and its side must be at least 1")
        if len(set(self.seed)) < len(self.seed):
            raise ValueError("seed names the same seed twice")
        if self.baseline is not None and self.baseline not in rows:
            raise ValueError(f"baseline={self.baseline} is not among the methods: {', '.join(rows)}")
        check_keys_are_used(self.solver, [row.solver for row in rows.values()])
        check_keys_reach_a_solver(self.prior, [], self.solver)
        return self

    def rows(self) -> dict[str, MethodOptions]:
        """Every method by its label: the recipe's, then one for each solver if a prior or a solver is named."""
        typed = self.solver[0].typed
        rows = {
            label: MethodOptions.check(
                {
                    **dict(method),
                    "solver": {**method.solver.plain(), **typed},
                    "per_problem": {name: {**keys, **typed} for name, keys in method.per_problem.items()},
                }
            )
            for label, method in self.methods.items()
        }
        for solver in self.solver if self.prior or self.solver[0].name or not rows else ():
            name, priors = solver.name or "fire", " + ".join(prior.label for prior in self.priors)
            label = priors if name == "fire" else f"{name} {priors}" if solver.kind.networks[1] else name
            if label in rows:
                raise ValueError(f"Two methods would be called {label}. Name them under `methods` in a recipe")
            rows[label] = MethodOptions.check({"prior": self.priors, "solver": solver})
        return rows


class DiagnoseConfig(OnImages):
    out: Location = Field(description="the folder for the page and its numbers: runs/diagnose")
    seed: Seed = Field(0, description="fixes every draw")
    drift_iterations: Iterations = Field(30, description="how often R, and R after D, is applied")

    @model_validator(mode="after")
    def _one_solver(self) -> Self:
        if [solver.name or "fire" for solver in self.solver] != ["fire"]:
            raise ValueError("diagnose looks at priors inside FiRe: leave solver at fire")
        check_keys_are_used(self.solver, self.solver)
        return self


EVAL_DEFAULTS: dict[str, Any] = {"problem": list(FOUR_PROBLEMS), "solver": [{}]}
DIAGNOSE_DEFAULTS: dict[str, Any] = {"problem": ["gaussian_blur"], "solver": [{}], "out": "runs/diagnose"}
