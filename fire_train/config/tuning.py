"""The keys of `tune`."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from fire_train.config.evaluation import OnImages
from fire_train.config.fields import Location, Many, Seed, Whole
from fire_train.config.manifest import bundle_in
from fire_train.config.problems import FOUR_PROBLEMS
from fire_train.config.solvers import SOLVER_KEYS, check_keys_are_used

DEFAULT_TRIALS, MOST_TRIALS = 36, 2000


class TuneConfig(OnImages):
    out: Many[Location] = Field([], description="the bundle to write, one for each prior: NAME-tuned.safetensors")
    trials: Whole | None = Field(
        None, ge=1, le=MOST_TRIALS, description=f"for each problem and solver: {DEFAULT_TRIALS}, unless minutes is set"
    )
    minutes: float | None = Field(None, gt=0, description="for each problem and solver")
    crops: Whole = Field(12, ge=1, le=1024, description="how many crops of the images score a trial")
    crop_size: Whole = Field(96, ge=16, le=1024, description="side of a crop")
    seed: Seed = Field(0, description="fixes the crops, the measurements and the search")

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        if not self.prior or any(prior.name == "identity" for prior in self.prior):
            raise ValueError("tune stores settings in bundles: give prior=BUNDLE, or a list of them")
        if len({*self.targets}) != len(self.prior):
            raise ValueError(f"out needs a different file for each of the {len(self.prior)} priors")
        if wrong := [out for out in self.targets if out.suffix != ".safetensors"]:
            raise ValueError(f"out is the tuned bundle, so its name ends in .safetensors, but found {wrong[0].name}")
        if plain := [solver.name for solver in self.solver if not SOLVER_KEYS[solver.name]]:
            raise ValueError(f"solver={plain[0]} has no settings to tune. Leave it out")
        if any(problem.mask not in (None, "random", "brush") for problem in self.problem):
            raise ValueError("tune works on crops, which a mask file does not fit. Use problem.mask=random or brush")
        check_keys_are_used(self.solver, [solver.name for solver in self.solver])
        return self

    @property
    def prior_paths(self) -> list[Path]:
        return [bundle_in(Path(prior.name).absolute()) for prior in self.prior]

    @property
    def targets(self) -> list[Path]:
        names = ((path, path.stem.removesuffix("-tuned")) for path in self.prior_paths)
        return self.out or [path.with_name(f"{name}-tuned.safetensors") for path, name in names]

    @property
    def most_trials(self) -> int:
        return self.trials or (MOST_TRIALS if self.minutes else DEFAULT_TRIALS)


TUNE_DEFAULTS: dict[str, Any] = {"problem": list(FOUR_PROBLEMS), "solver": ["fire"]}
