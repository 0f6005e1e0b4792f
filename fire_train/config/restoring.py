"""The keys of `restore`."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fire_train.config.degradations import Photons
from fire_train.config.evaluation import DEFAULT_PRIOR, MethodOptions, PriorOptions
from fire_train.config.fields import Fraction, Location, Many, Options, Seed, Text, Whole
from fire_train.config.machine import MachineOptions
from fire_train.config.problems import ProblemOptions, check_problems
from fire_train.config.solvers import SolverKeys

NEEDED = {
    "blur": ("kernel", "the kernel's file"),
    "gaussian_blur": ("sigma", "the blur's width in pixels"),
    "motion_blur": ("kernel", "the kernel's file"),
    "inpainting": ("mask", "an image that marks the holes"),
}
NO_PICTURES = {"mri": "k-space with its sampling mask", "ct": "a sinogram with its geometry"}
OWN_KEYS = {"noise", "photons", "kernel_number", "trust", "holes", "pattern", "boundary"}  # `eval` lacks or draws them


class MeasurementOptions(Options):
    """How the user's image was made. Unlike a benchmark problem, it has no defaults to fall back on.

    Keys that are not listed go to the degradation of that name.
    """

    model_config = ConfigDict(extra="allow")

    name: Text = Field(
        description="blur, gaussian_blur, denoise, sr2, sr3, sr4, inpainting, demosaic, or a plug-in's degradation"
    )
    noise: Fraction | None = Field(None, description="standard deviation of the noise, where white is 1: estimated")
    photons: Photons | None = Field(None, description="photons at white, for photon noise: estimated")
    like: Text | None = Field(None, description="the problem whose stored settings to use, if this one has none")
    sigma: float | None = Field(None, ge=0, le=20, description="width of gaussian_blur, in pixels")
    kernel: Location | None = Field(None, description="of blur, sr2, sr3 or sr4: an image, .npy, .npz, .mat or text")
    kernel_number: Whole | None = Field(None, ge=1, description="which kernel of a stack or folder, from 1")
    trust: bool = Field(False, description="undo the blur as given, even off centre or against the picture's evidence")
    resize: Literal["matlab", "deepinv"] | None = Field(None, description="grid of bicubic downsampling: matlab")
    mask: Location | None = Field(None, description="of inpainting: an image that marks the holes")
    holes: Literal["black", "white"] | None = Field(None, description="the mask's colour in the holes: found")
    pattern: Literal["rggb", "bggr", "grbg", "gbrg"] | None = Field(
        None, description="of demosaic: the colours of the first two pixels of the first two rows"
    )
    boundary: Literal["open", "circular"] = Field(
        "open", description="open: the scene goes on past the edges; circular: a simulated blur that wraps around"
    )

    def as_problem(self) -> ProblemOptions:
        """Other programs downsample on MATLAB's grid, which keeps the image's centre in place."""
        problem = ProblemOptions.check(self.model_dump(mode="json", exclude=OWN_KEYS), under="problem")
        if "resize" in problem.takes() and not (self.kernel or self.resize):
            return problem.model_copy(update={"resize": "matlab"})
        return problem

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.name in NO_PICTURES:
            raise ValueError(
                f"restore reads pictures, and {self.name} measures {NO_PICTURES[self.name]}. "
                "In Python, give the measurement and its physics to fire_train.solve"
            )
        key, meaning = NEEDED.get(self.name, ("name", ""))
        if getattr(self, key) is None:
            raise ValueError(f"{self.name} needs {meaning}: add problem.{key}=...")
        check_problems([self.as_problem()])
        for key, owner, present in (
            ("kernel_number", "problem.kernel", self.kernel),
            ("holes", "problem.mask", self.mask),
            ("pattern", "problem=demosaic", self.name == "demosaic"),
        ):
            if getattr(self, key) and not present:
                raise ValueError(f"problem.{key} belongs to {owner}, but the problem is {self.name} without it")
        return self


class RestoreConfig(MachineOptions):
    source: Location
    prior: Many[PriorOptions] = Field(
        default_factory=lambda: [PriorOptions.check({})],
        min_length=1,
        max_length=16,
        description=f"a bundle, a published prior, or a list: an ensemble ({DEFAULT_PRIOR})",
    )
    problem: MeasurementOptions
    solver: SolverKeys = Field(default_factory=SolverKeys)
    out: Location | None = Field(None, description="the file or folder to write: NAME-restored, beside the input")
    tile: Whole = Field(1024, ge=64, le=16_384, multiple_of=64, description="largest spacing of a large image's tiles")
    seed: Seed = Field(0, description="fixes the solver's draws")

    def method(self) -> MethodOptions:
        return MethodOptions.check({"prior": self.prior, "solver": self.solver})

    @model_validator(mode="after")
    def _keys_are_used(self) -> Self:
        self.method().check_keys()
        return self
