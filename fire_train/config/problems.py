"""The keys under `problem`. A problem is a registered degradation with fixed parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from fire_train.config.degradations import DegradationOptions, Photons
from fire_train.config.fields import Fraction, Location, Many, Options, Text, Whole, absolute, as_list
from fire_train.config.networks import NetworkOptions
from fire_train.errors import FireTrainError, nearest
from fire_train.registry import DEGRADATIONS

FOUR_PROBLEMS = ("gaussian_blur", "motion_blur", "sr4", "inpainting")
STANDARD_NOISE = 0.01

Keys = dict[str, Any]


class MaskFileOptions(DegradationOptions):
    """A mask that is read from a file. It suits one image size, so it is a problem and never part of a bundle."""

    masks: ClassVar[bool] = True
    name: str = "mask_file"
    file: Location

    def caption(self) -> str:
        return f"the mask {self.file.name}"


class PhysicsOptions(DegradationOptions):
    """`physics` is a `degradations.foreign.PhysicsSource`, which only Python can give."""

    name: str = "physics"
    physics: Any = Field(exclude=True)

    @property
    def masks(self) -> bool:  # type: ignore[override]
        return self.physics.masks

    @property
    def channels(self) -> int | None:  # type: ignore[override]
        return self.physics.channels

    @property
    def downscale(self) -> int:
        return self.physics.downscale

    def shown(self) -> Keys:
        return self.plain()

    def caption(self) -> str:
        return "an operator that was given in Python"


def _gaussian(sigma: float = 2.0) -> Keys:
    return {"name": "gaussian_blur", "sigma": sigma, "size": max(25, int(12 * sigma) | 1)}


def _blur(kernel: Path | None = None) -> Keys:
    return {"name": "kernels", "kernel": kernel} if kernel else {"name": "motion_blur", "sigma": 0.5, "fixed": 0}


def _enlargement(factor: int, kernel: Path | None = None, resize: str | None = None) -> Keys:
    if kernel and resize:
        raise ValueError("problem.resize is the grid of bicubic downsampling, which problem.kernel replaces")
    if kernel:
        return {"name": "kernels", "kernel": kernel, "factor": factor}
    return {"name": "downsample", "factor": factor, "resize": resize or "deepinv"}


def _inpainting(mask: str = "random", p: float | None = None) -> Keys:
    if mask == "random":
        return {"name": "pixel_mask", "p": 0.5 if p is None else p}
    if p is not None:
        raise ValueError("problem.p is the share that problem.mask=random loses, and means nothing to another mask")
    return {"name": "brush_mask"} if mask == "brush" else {"name": "mask_file", "file": mask}


class Standard(NamedTuple):
    """A problem whose name stands for a degradation with the usual parameters."""

    keys: tuple[str, ...]
    degradation: Callable[..., Keys]
    borrows: tuple[str, ...] = ()
    """The problems whose stored settings it takes when it has none."""


STANDARD = {
    "blur": Standard(("kernel",), _blur),
    "gaussian_blur": Standard(("sigma",), _gaussian, ("blur",)),
    "motion_blur": Standard(("kernel",), _blur),
    "sr2": Standard(("kernel", "resize"), partial(_enlargement, 2), ("sr4",)),
    "sr3": Standard(("kernel", "resize"), partial(_enlargement, 3), ("sr4",)),
    "sr4": Standard(("kernel", "resize"), partial(_enlargement, 4)),
    "inpainting": Standard(("mask", "p"), _inpainting),
    "denoise": Standard((), lambda: {"name": "noise"}, ("blur",)),
}
UNREGISTERED: dict[str, type[DegradationOptions]] = {"mask_file": MaskFileOptions, "physics": PhysicsOptions}
COMMON_KEYS = ("name", "noise", "photons", "like")


def _mask(value: str) -> str:
    return value if value in ("random", "brush") else absolute(value)


class ProblemOptions(Options):
    """Several noise levels or kernels make it a grid. Keys that are not listed go to the degradation of that name."""

    model_config = ConfigDict(extra="allow")

    name: Text = Field(description=f"{', '.join(STANDARD)}, demosaic, mri, ct, or any degradation")
    noise: Many[Fraction] = Field(
        [STANDARD_NOISE], min_length=1, max_length=100, description="standard deviation, where white is 1; or a list"
    )
    photons: Photons | None = Field(None, description="add photon noise, with this many photons at white")
    like: Text | None = Field(None, description="the problem whose stored settings to use, if this one has none")
    sigma: float | None = Field(None, ge=0, le=20, description="width of gaussian_blur: 2")
    kernel: Location | None = Field(None, description="of a blur or of sr2, sr3 and sr4: a file, a stack or a folder")
    resize: Literal["matlab", "deepinv"] | None = Field(None, description="grid of bicubic downsampling: deepinv")
    mask: Annotated[str, AfterValidator(_mask)] | None = Field(
        None, description="random, brush, or an image that is white where observed"
    )
    p: Fraction | None = Field(None, description="share of the pixels that the random mask loses: 0.5")
    acceleration: float | None = Field(None, description="of mri: one line of k-space in 4 is measured")
    angles: Whole | None = Field(None, description="of ct: 32 views")
    physics: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def _known(self) -> Self:
        if len(set(self.noise)) < len(self.noise):
            raise ValueError("noise names the same level twice")
        if self.physics is not None and not hasattr(self.physics, "for_shape"):
            raise ValueError("only Python can give a physics: fire_train.evaluate(problem=physics, ...)")
        self.takes()
        return self

    def takes(self) -> Sequence[str]:
        """The keys of its operator."""
        if self.physics is not None:
            return ["physics"]
        if self.name in STANDARD:
            return STANDARD[self.name].keys
        return [key for key in DEGRADATIONS.find(self.name, tuple(STANDARD)).key_names() if key not in COMMON_KEYS]

    @property
    def given(self) -> Keys:
        return {key: value for key, value in self if value is not None and key not in COMMON_KEYS}

    def degradation(self, noise: float | None = None) -> DegradationOptions:
        """At the first noise level, unless another is given."""
        keys = {key: value for key, value in self.given.items() if key in self.takes()}
        if self.physics is not None:
            keys = {"name": "physics", **keys}
        else:
            keys = STANDARD[self.name].degradation(**keys) if self.name in STANDARD else {"name": self.name, **keys}
        kind = UNREGISTERED.get(keys["name"]) or DEGRADATIONS.find(keys["name"])
        noise = self.noise[0] if noise is None else noise
        return kind.check({**keys, "noise": noise, "photons": self.photons}, under="problem")

    def names(self) -> list[str]:
        """Its own name, then those of the problems whose stored settings it may borrow."""
        return with_lenders(self.name, self.like, self.degradation())


def with_lenders(name: str, like: str | None = None, degradation: DegradationOptions | None = None) -> list[str]:
    if like or name in STANDARD:
        return [name, *(with_lenders(like) if like else STANDARD[name].borrows)]
    if degradation is None and DEGRADATIONS.knows(name):
        degradation = DEGRADATIONS.find(name).model_construct()
    return [name, *with_lenders(degradation.like if degradation else "blur")]


def known_problem(name: str) -> str:
    """`name`, if it is a standard problem or a registered degradation."""
    ProblemOptions.model_construct(name=name, physics=None).takes()
    return name


ProblemName = Annotated[str, AfterValidator(known_problem)]


def check_grid(network: NetworkOptions, trained: DegradationOptions, measured: DegradationOptions) -> None:
    """Refuse to give an enlarging network pixels that lie elsewhere than those it was trained on."""
    known = [grid for part in trained.leaves() if (grid := getattr(part, "resize", None))]
    grid = getattr(measured, "resize", None)
    if network.upscale > 1 and known and grid not in known and not isinstance(measured, PhysicsOptions):
        raise FireTrainError(
            f"This network was trained on the sampling grid of {known[0]}, and the problem has another, so its result "
            f"would be shifted. Use problem.resize={known[0]}{'' if grid else ' in place of a kernel'}."
        )


def _checked(problems: list[ProblemOptions]) -> list[ProblemOptions]:
    """A key that is typed for a list goes to the problems that take it.

    The paper's tables have bicubic `sr4` beside `motion_blur`, which therefore keeps its kernel to itself.
    """
    names = [problem.name for problem in problems]
    if len(set(names)) < len(names):
        raise ValueError(f"the same problem is named twice: {max(names, key=names.count)}")
    taken = {(key, str(p.given.get(key))) for p in problems for key in p.takes()}
    for key in (key for p in problems for key, value in p.given.items() if (key, str(value)) not in taken):
        owners = [name for name, each in STANDARD.items() if key in each.keys]
        owners += [name for name, each in DEGRADATIONS.options.items() if key in each.key_names()]
        if not owners:
            known = [*COMMON_KEYS, *(key for key, _ in taken), *ProblemOptions.key_names()]
            raise ValueError(f"there is no key problem.{key}. Did you mean problem.{nearest(key, known)}?")
        raise ValueError(f"problem.{key} belongs to problem={owners[0]}, but the problem is {', '.join(names)}")
    claimed = {p.kernel for p in problems if p.name == "motion_blur"}
    problems = [
        p.model_copy(update={"kernel": None}) if "resize" in p.takes() and p.kernel in claimed else p for p in problems
    ]
    for problem in problems:
        problem.degradation()
    return problems


Problems = Annotated[Many[ProblemOptions], AfterValidator(_checked)]


def check_problems(problems: Any) -> list[ProblemOptions]:
    return _checked(as_list(problems))
