"""The keys of `eval` and `diagnose`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from fire_train.config.fields import Location, Many, Options, Seed, Whole, absolute
from fire_train.config.machine import MachineOptions
from fire_train.config.problems import FOUR_PROBLEMS, ProblemName, ProblemOptions, check_problems
from fire_train.config.solvers import Iterations, SolverOptions, check_keys_are_used

Keys = Annotated[
    dict[str, JsonValue], BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)
]


def _prior_name(text: str) -> str:
    """A bare word that is no file stays a word: it may be a published prior or a key of `bundles`."""
    return text if text == "identity" or (text.isidentifier() and not Path(text).is_file()) else absolute(text)


class PriorOptions(Options):
    name: Annotated[str, AfterValidator(_prior_name)] = Field(description="a bundle, identity, or a published prior")
    degradation: Keys = Field({}, description="keys of the prior's degradation to change, such as sigma or noise")
    condition: bool = Field(False, description="degrade with the problem's own operator")

    @property
    def label(self) -> str:
        path = Path(self.name)
        in_a_run = path.stem in ("prior", "prior-tuned")
        name = path.parent.name + path.stem.removeprefix("prior") if in_a_run else path.stem
        return name + " (conditioned)" * self.condition


class MethodOptions(Options):
    """One row of a table."""

    prior: Many[PriorOptions] = Field([], max_length=16)
    solver: SolverOptions = Field(default_factory=SolverOptions)
    per_problem: dict[ProblemName, SolverOptions] = {}
    paper: dict[ProblemName, float] = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.prior and self.solver.name != "none":
            raise ValueError(f"solver={self.solver.name} needs a prior: add prior=BUNDLE, or prior=identity")
        return self


class OnImages(MachineOptions):
    images: Many[Location] = Field(min_length=1, description="folders or files of clean images")
    problem: Many[ProblemOptions] = Field(min_length=1, description="one problem or a list")
    prior: Many[PriorOptions] = Field(
        [], max_length=16, description="a bundle, identity, a published prior, or a list: an ensemble"
    )
    solver: Many[SolverOptions] = Field(min_length=1, description="one solver, or a list: a row each")

    @model_validator(mode="after")
    def _problem_keys_are_used(self) -> Self:
        check_problems(self.problem)
        return self


class EvalConfig(OnImages):
    recipe: str | None = Field(None, description="table1, table2 or a YAML file")
    out: Location = Field(description="the evaluation's folder: runs/eval, or runs/RECIPE")
    seed: Many[Seed] = Field(
        [0], min_length=1, max_length=1000, description="one seed or a list; each is a new measurement"
    )
    lpips: bool = Field(False, description="also score LPIPS, which downloads AlexNet")
    clamp: bool = Field(True, description="clamp results to [0, 1] before scoring")
    y_channel: bool = Field(False, description="score luma alone")
    border: Whole = Field(0, ge=0, description="pixels left out of the scores on each side")
    baseline: str | None = Field(None, description="the method that the others are compared with: the first")
    methods: dict[str, MethodOptions] = Field({}, description="named rows, each with its prior and solver")
    bundles: dict[str, Location] = Field({}, description="short names for the bundles that methods use")
    paper_note: str | None = Field(None, description="what the methods' `paper` figures were measured on")

    @model_validator(mode="after")
    def _rows_make_sense(self) -> Self:
        rows = self.rows()
        if len(set(self.seed)) < len(self.seed):
            raise ValueError("seed names the same seed twice")
        if self.baseline is not None and self.baseline not in rows:
            raise ValueError(f"baseline={self.baseline} is not among the methods: {', '.join(rows)}")
        check_keys_are_used(self.solver, (row.solver.name for row in rows.values()))
        return self

    def rows(self) -> dict[str, MethodOptions]:
        """Every method by its label: the recipe's, then one per solver for `prior`."""
        typed = {key: value for key, value in self.solver[0] if value is not None and key != "name"}
        rows = {
            label: method.model_copy(
                update={
                    "solver": method.solver.model_copy(update=typed),
                    "per_problem": {name: keys.model_copy(update=typed) for name, keys in method.per_problem.items()},
                }
            )
            for label, method in self.methods.items()
        }
        for solver in self.solver if self.prior or not rows else ():
            priors = " + ".join(prior.label for prior in self.prior)
            label = "none" if solver.name == "none" else priors if solver.name == "fire" else f"{solver.name} {priors}"
            if label in rows:
                raise ValueError(f"Two methods would be called {label}. Name them under `methods` in a recipe")
            rows[label] = MethodOptions.check({"prior": self.prior, "solver": solver})
        return rows


class DiagnoseConfig(OnImages):
    out: Location = Field(description="the folder for the page and its numbers: runs/diagnose")
    seed: Seed = Field(0, description="fixes every draw")
    drift_iterations: Iterations = Field(30, description="how often R, and R after D, is applied")

    @model_validator(mode="after")
    def _one_solver(self) -> Self:
        if not self.prior or [solver.name for solver in self.solver] != ["fire"]:
            raise ValueError("diagnose looks at priors inside FiRe: give prior=BUNDLE and leave solver at fire")
        return self


EVAL_DEFAULTS: dict[str, Any] = {"problem": list(FOUR_PROBLEMS), "solver": ["fire"]}
DIAGNOSE_DEFAULTS: dict[str, Any] = {"problem": ["gaussian_blur"], "solver": ["fire"], "out": "runs/diagnose"}
