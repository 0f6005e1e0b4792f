"""The keys of `restore`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fire_train.config.evaluation import PriorOptions
from fire_train.config.fields import Fraction, Location, Many, Options, Seed, Whole
from fire_train.config.machine import MachineOptions
from fire_train.config.problems import ProblemName, ProblemOptions, check_problems
from fire_train.config.solvers import SolverOptions, check_keys_are_used

NEEDED = {
    "gaussian_blur": ("sigma", "the blur's width in pixels"),
    "motion_blur": ("kernel", "the kernel's file"),
    "inpainting": ("mask", "an image that is white where the pixels are good"),
}


class MeasurementOptions(Options):
    """How the user's image was made. Unlike a benchmark problem, it has no defaults to fall back on."""

    name: ProblemName = Field(description="gaussian_blur, motion_blur, sr2, sr3, sr4 or inpainting")
    noise: Fraction | None = Field(None, description="standard deviation of the noise, where white is 1: estimated")
    sigma: float | None = Field(None, ge=0, le=20, description="width of gaussian_blur, in pixels")
    kernel: Location | None = Field(None, description="kernel of motion_blur: an image, .npy, .mat or text")
    mask: Location | None = Field(None, description="mask of inpainting: white where the pixels are good")
    boundary: Literal["open", "circular"] = Field(
        "open", description="open: the scene goes on past the edges; circular: a simulated blur that wraps around"
    )

    def at_noise(self, noise: float) -> ProblemOptions:
        return ProblemOptions.check(
            {**self.model_dump(mode="json", exclude={"boundary"}), "noise": noise}, under="problem"
        )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        key, meaning = NEEDED.get(self.name, ("name", ""))
        if getattr(self, key) is None:
            raise ValueError(f"{self.name} needs {meaning}: add problem.{key}=...")
        check_problems([self.at_noise(0)])
        return self


class RestoreConfig(MachineOptions):
    source: Location
    prior: Many[PriorOptions] = Field(
        min_length=1, max_length=16, description="a bundle, a published prior, or a list: an ensemble"
    )
    problem: MeasurementOptions
    solver: SolverOptions = Field(default_factory=SolverOptions)
    out: Location | None = Field(None, description="the file or folder to write: NAME-restored, beside the input")
    tile: Whole = Field(1024, ge=64, le=16_384, multiple_of=64, description="side of the tiles of a large image")
    seed: Seed = Field(0, description="fixes the solver's draws")

    @model_validator(mode="after")
    def _keys_are_used(self) -> Self:
        check_keys_are_used([self.solver], [self.solver.name])
        return self
