"""The keys of `tune`."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from fire_train.config.evaluation import OnImages, check_keys_reach_a_solver
from fire_train.config.fields import Location, Many, Options, Seed, Whole
from fire_train.config.manifest import BUNDLE
from fire_train.config.problems import FOUR_PROBLEMS
from fire_train.config.settings import SYNONYMS


class Budget(Options):
    """What each problem, noise level and solver gets."""

    trials: Whole = Field(16, ge=1, le=2000, description="settings to try in the search")
    steps: Whole | None = Field(
        None, ge=0, le=100_000, description="of gradient descent: 4 for each trial, or as many as fit minutes"
    )
    minutes: float | None = Field(None, gt=0, description="a limit on the time")
    crops: Whole = Field(12, ge=1, le=1024, description="how many crops of the images score a trial")
    crop_size: Whole = Field(64, ge=16, le=1024, description="side of a crop")
    seed: Seed = Field(0, description="fixes the crops, the measurements and the search")

    @property
    def most_steps(self) -> int:
        return self.steps if self.steps is not None else 100_000 if self.minutes else 4 * self.trials


class TuneConfig(Budget, OnImages):
    out: Many[Location] = Field([], description="the bundle to write, one for each prior: NAME-tuned.safetensors")

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        if any(prior.name == "identity" for prior in self.priors):
            raise ValueError("tune stores settings in bundles: give prior=BUNDLE, or a list of them")
        if len({*self.targets}) != len(self.priors):
            raise ValueError(f"out needs a different file for each of the {len(self.priors)} priors")
        if wrong := [out for out in self.targets if out.suffix != ".safetensors"]:
            raise ValueError(f"out is the tuned bundle, so its name ends in .safetensors, but found {wrong[0].name}")
        if plain := [solver.name for solver in self.solver if not solver.kind.learned and not solver.kind.searched]:
            raise ValueError(f"solver={plain[0]} has no settings to tune. Leave it out")
        solvers = [solver.name or "fire" for solver in self.solver]
        for names in (solvers, [SYNONYMS.get(problem.name, problem.name) for problem in self.problem]):
            if len(set(names)) < len(names):
                raise ValueError(
                    f"a bundle has one place for the settings of {max(names, key=names.count)}: name it once"
                )
        if any(problem.mask not in (None, "random", "brush") for problem in self.problem):
            raise ValueError("tune works on crops, which a mask file does not fit. Use problem.mask=random or brush")
        check_keys_reach_a_solver(self.priors, self.solver, self.solver)
        return self

    @property
    def targets(self) -> list[Path]:
        """Beside each prior's file, or in the working folder for a prior that goes by name."""
        paths = (Path(Path(p.name).name if "://" in p.name else p.name).absolute() for p in self.priors)
        files = (path / BUNDLE if path.is_dir() else path for path in paths)
        return self.out or [path.with_name(f"{path.stem.removesuffix('-tuned')}-tuned.safetensors") for path in files]


TUNE_DEFAULTS: dict[str, Any] = {"problem": list(FOUR_PROBLEMS), "solver": [{}]}
