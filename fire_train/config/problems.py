"""The benchmark problems. Each is a degradation with fixed parameters."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from fire_train.config import degradations
from fire_train.config.fields import Fraction, Location, Options, absolute

ProblemName = Literal["gaussian_blur", "motion_blur", "sr2", "sr3", "sr4", "inpainting"]
FOUR_PROBLEMS: tuple[ProblemName, ...] = ("gaussian_blur", "motion_blur", "sr4", "inpainting")
STANDARD_NOISE, STANDARD_SIGMA = 0.01, 2.0
PROBLEM_KEYS = {"gaussian_blur": ("sigma",), "motion_blur": ("kernel",), "inpainting": ("mask", "p")}


class MaskFileOptions(degradations.DegradationOptions):
    """A mask that is read from a file. It suits one image size, so it is a problem and never part of a bundle."""

    masks: ClassVar[bool] = True
    name: str = "mask_file"
    file: Location


def _mask(value: str) -> str:
    return value if value in ("random", "brush") else absolute(value)


class ProblemOptions(Options):
    name: ProblemName = Field(description="gaussian_blur, motion_blur, sr2, sr3, sr4 or inpainting")
    noise: Fraction = Field(STANDARD_NOISE, description="standard deviation of the measurement's noise; white is 1")
    sigma: float | None = Field(None, ge=0, le=20, description="width of gaussian_blur: 2")
    kernel: Location | None = Field(None, description="kernel file for motion_blur; unset, a fixed generated kernel")
    mask: Annotated[str, AfterValidator(_mask)] | None = Field(
        None, description="random, brush, or an image that is white where observed"
    )
    p: Fraction | None = Field(None, description="share of the pixels that the random mask loses: 0.5")

    def degradation(self) -> degradations.DegradationOptions:
        kind, keys = self._operator()
        return kind.check({**keys, "noise": self.noise}, under="problem")

    def describe(self) -> str:
        """For a caption."""
        keys = self._operator()[1]
        if self.name == "gaussian_blur":
            operator = f"a Gaussian of width {keys['sigma']:g}, {keys['size']}x{keys['size']}"
        elif self.name == "motion_blur":
            operator = f"the kernel {self.kernel.name}" if self.kernel else "the generated default kernel"
        elif "factor" in keys:
            operator = f"{keys['factor']}-fold bicubic reduction"
        elif "p" in keys:
            operator = f"{100 * keys['p']:g}% of the pixels lost at random"
        else:
            operator = f"the mask {Path(keys['file']).name}" if keys else "brush strokes"
        return f"{self.name} is {operator}, with noise {self.noise:g}"

    def _operator(self) -> tuple[type[degradations.DegradationOptions], dict[str, Any]]:
        if self.name == "gaussian_blur":
            sigma = STANDARD_SIGMA if self.sigma is None else self.sigma
            return degradations.GaussianBlurOptions, {"sigma": sigma, "size": max(25, int(12 * sigma) | 1)}
        if self.name == "motion_blur" and self.kernel:
            return degradations.KernelsOptions, {"kernel": self.kernel}
        if self.name == "motion_blur":
            return degradations.MotionBlurOptions, {"sigma": 0.5, "fixed": 0}
        if self.name != "inpainting":
            return degradations.DownsampleOptions, {"factor": int(self.name[-1]), "resize": "deepinv"}
        if self.mask in (None, "random"):
            return degradations.PixelMaskOptions, {"p": 0.5 if self.p is None else self.p}
        return (degradations.BrushMaskOptions, {}) if self.mask == "brush" else (MaskFileOptions, {"file": self.mask})


def check_problems(problems: Sequence[ProblemOptions]) -> None:
    names = [problem.name for problem in problems]
    if len(set(names)) < len(names):
        raise ValueError("problem names the same problem twice")
    given = {key for problem in problems for key in problem.plain()}
    for owner, keys in PROBLEM_KEYS.items():
        if owner not in names and (unused := given.intersection(keys)):
            raise ValueError(f"problem.{min(unused)} belongs to problem={owner}, but the problem is {', '.join(names)}")
    for problem in problems:
        problem.degradation()
