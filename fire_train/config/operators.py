"""The keys of each built-in degradation. A range is drawn from uniformly, once per sample."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fire_train.config.degradations import AnyDegradation, DegradationOptions, described
from fire_train.config.fields import Fraction, Location, Many, Range, Seed, Whole, as_list
from fire_train.config.layers import overlay
from fire_train.registry import DEGRADATIONS

MAX_KERNEL_SIZE = 255
MAX_KERNEL_VALUES = 500_000


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"a generated kernel needs an odd size, so that it has a centre, but found {size}")
    return size


KernelSize = Annotated[Whole, Field(ge=1, le=MAX_KERNEL_SIZE), AfterValidator(_odd)]
Factor = Annotated[Whole, Field(ge=2, le=16)]


@DEGRADATIONS.declare
class NoiseOptions(DegradationOptions):
    """Gaussian noise alone. Its level may be given as `sigma` or as `noise`."""

    smooth: ClassVar[bool] = True
    name: str = "noise"
    noise: Range[Fraction] = Field((0.05, 0.05), description="standard deviation, also called sigma; white is 1")

    def caption(self) -> str:
        return "no operator"

    def describe(self) -> str:
        return super().describe() if any(self.noise) or self.photons else "no degradation"

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        return (
            {**{key: values[key] for key in values if key != "sigma"}, "noise": values["sigma"]}
            if "sigma" in values
            else values
        )


class ConvolutionOptions(DegradationOptions):
    boundary: Literal["circular"] = Field("circular", description="the image wraps around")


@DEGRADATIONS.declare
class GaussianBlurOptions(ConvolutionOptions):
    strength_key: ClassVar[str | None] = "sigma"
    smooth: ClassVar[bool] = True
    name: str = "gaussian_blur"
    sigma: Range[Annotated[float, Field(ge=0, le=64)]] = Field((0.001, 4.0), description="width, in pixels")
    size: KernelSize = Field(31, description="kernel size")

    def caption(self) -> str:
        return f"a Gaussian of width {described(list(self.sigma))}, {self.size}x{self.size}"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.size < 4 * self.sigma[1]:
            needed = int(6 * self.sigma[1]) | 1
            raise ValueError(
                f"a kernel of size {self.size} would cut off a blur of sigma {self.sigma[1]:g}: set size to {needed}"
            )
        return self


@DEGRADATIONS.declare
class DiffractionBlurOptions(ConvolutionOptions):
    name: str = "diffraction_blur"
    cutoff: float = Field(0.2, ge=0.01, le=0.25, description="pupil radius, in cycles per pixel")
    aberration: float = Field(
        0.15, ge=0, le=2, description="width of the range of Zernike coefficients 4 to 11, in waves"
    )
    size: KernelSize = Field(31, description="kernel size")


@DEGRADATIONS.declare
class MotionBlurOptions(ConvolutionOptions):
    strength_key: ClassVar[str | None] = "sigma"
    name: str = "motion_blur"
    l: float = Field(0.6, ge=0.01, le=10, description="length scale of the trajectory")  # noqa: E741
    sigma: Range[Annotated[float, Field(ge=0, le=10)]] = Field((1.0, 1.0), description="spread of the trajectory")
    size: KernelSize = Field(31, description="kernel size; the blur scales with it")
    fixed: Seed | None = Field(None, description="give every sample the one kernel with this number")

    def caption(self) -> str:
        return "the generated default kernel" if self.fixed == 0 else super().caption()


@DEGRADATIONS.declare
class CameraShakeOptions(ConvolutionOptions):
    strength_key: ClassVar[str | None] = "extent"
    smooth: ClassVar[bool] = True
    name: str = "camera_shake"
    extent: Range[Annotated[float, Field(ge=0, le=120)]] = Field(
        (4.0, 26.0), description="twice the path's greatest distance from its centre, in pixels"
    )


class SubsampledOptions(ConvolutionOptions):
    factor: Factor | None = Field(None, description="then keep every nth pixel, from the first")

    @property
    def downscale(self) -> int:
        return self.factor or 1


@DEGRADATIONS.declare
class OvalBlurOptions(SubsampledOptions):
    """An elliptical spot in any direction, from a Gaussian to the disc of a lens that is out of focus."""

    strength_key: ClassVar[str | None] = "sigma"
    smooth: ClassVar[bool] = True
    name: str = "oval_blur"
    sigma: Range[Annotated[float, Field(ge=0, le=32)]] = Field((0.5, 3.0), description="width of each axis, in pixels")


@DEGRADATIONS.declare
class KernelsOptions(SubsampledOptions):
    """The user's own kernels. A bundle holds their values and never their paths."""

    name: str = "kernels"
    kernel: Many[Location] = Field([], description="files or folders of kernels: images, .npy, .mat or text")
    values: list[list[list[float]]] = Field([], description="the kernels themselves, as rows of numbers")

    def caption(self) -> str:
        blur = (
            f"a convolution with {', '.join(path.name for path in self.kernel)}" if self.kernel else super().caption()
        )
        return blur + f", then one pixel in {self.factor} along each axis" * bool(self.kernel and self.factor)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.kernel and not self.values:
            raise ValueError("name the kernels with degradation.kernel=FILE")
        if sum(len(row) for rows in self.values for row in rows) > MAX_KERNEL_VALUES:
            raise ValueError(f"the kernels hold more than {MAX_KERNEL_VALUES:,} values in all")
        for rows in self.values:
            if len({len(row) for row in rows}) != 1 or max(len(rows), len(rows[0])) > MAX_KERNEL_SIZE:
                raise ValueError(f"a kernel is a rectangle of at most {MAX_KERNEL_SIZE} rows and columns")
            if not 0 < sum(map(sum, rows)) < 1e30:
                raise ValueError("a kernel's values must have a positive sum")
        return self


@DEGRADATIONS.declare
class DownsampleOptions(ConvolutionOptions):
    name: str = "downsample"
    factor: Factor = Field(2, description="of bicubic downsampling")
    resize: Literal["matlab", "deepinv"] = Field(
        "matlab", description="whose sampling grid; they differ by up to a pixel"
    )

    @property
    def downscale(self) -> int:
        return self.factor

    def caption(self) -> str:
        return f"{self.factor}-fold bicubic downsampling on the grid of {self.resize}"


@DEGRADATIONS.declare
class PixelMaskOptions(DegradationOptions):
    masks: ClassVar[bool] = True
    strength_key: ClassVar[str | None] = "p"
    name: str = "pixel_mask"
    p: Range[Fraction] = Field((0.1, 0.9), description="chance that a pixel is lost, in all its channels")

    def caption(self) -> str:
        return f"{described([100 * p for p in self.p])}% of the pixels lost at random"


@DEGRADATIONS.declare
class BrushMaskOptions(DegradationOptions):
    masks: ClassVar[bool] = True
    strength_key: ClassVar[str | None] = "width"
    name: str = "brush_mask"
    strokes: Range[Annotated[Whole, Field(ge=0, le=64)]] = Field(
        (2, 6), description="strokes, each of 4 straight parts"
    )
    length: Range[Fraction] = Field((0.05, 0.25), description="of each part, over the image's shorter side")
    width: Range[Fraction] = Field((0.02, 0.06), description="of the brush, over the image's shorter side")


@DEGRADATIONS.declare
class JpegOptions(DegradationOptions):
    linear: ClassVar[bool] = False
    name: str = "jpeg"
    quality: Range[Annotated[float, Field(ge=1, le=100)]] = Field((20.0, 100.0), description="JPEG quality")

    @property
    def like(self) -> str:
        return "denoise"

    def strongest(self) -> dict[str, Any]:
        return {"quality": self.quality[0]}


@DEGRADATIONS.declare
class DemosaicOptions(DegradationOptions):
    channels: ClassVar[int | None] = 3
    name: str = "demosaic"

    @property
    def like(self) -> str:
        return "inpainting"

    def caption(self) -> str:
        return "a Bayer pattern with blue at the first pixel"


@DEGRADATIONS.declare
class MriOptions(DegradationOptions):
    channels: ClassVar[int | None] = 2
    name: str = "mri"
    acceleration: float = Field(4, ge=1, le=24, description="one line of k-space in this many is measured")
    phase: float = Field(1, ge=0, le=10, description="how far the image's smooth phase strays from 0, in radians")

    @property
    def like(self) -> str:
        return "inpainting"

    def caption(self) -> str:
        return (
            f"single-coil MRI of a complex image, accelerated {self.acceleration:g} times and scored on its magnitude"
        )


@DEGRADATIONS.declare
class CtOptions(DegradationOptions):
    channels: ClassVar[int | None] = 1
    name: str = "ct"
    angles: Whole = Field(32, ge=1, le=2000, description="views, spread evenly over half a turn")

    def caption(self) -> str:
        return f"parallel-beam CT of the luma from {self.angles} angles, scaled to norm 1"


@DEGRADATIONS.declare
class MixtureOptions(DegradationOptions):
    """Each sample gets one of several degradations. A key that just one of them has may be set on the mixture."""

    name: str = "mixture"
    of: Many[AnyDegradation] = Field(min_length=1, max_length=16, description="the degradations")
    weights: Many[Annotated[float, Field(ge=0, le=1e6)]] | None = Field(
        None, description="their shares; equal unless set"
    )

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        values, parts = dict(values), as_list(values.get("of", []))
        names = [part.get("name") if isinstance(part, dict) else part for part in parts]
        keys: list[list[str]] = [DEGRADATIONS.find(name).key_names() if isinstance(name, str) else [] for name in names]
        for key in [key for key in values if key not in cls.key_names()]:
            owners = [number for number in range(len(parts)) if key in keys[number]]
            if len(owners) > 1:
                raise ValueError(
                    f"several parts have {key}: set " + " or ".join(f"of.{n}.{key} for {names[n]}" for n in owners)
                )
            if owners:
                parts[owners[0]] = overlay(parts[owners[0]], {key: values.pop(key)})
        return {**values, "of": parts}

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.weights is not None and (len(self.weights) != len(self.of) or not any(self.weights)):
            raise ValueError(f"give {len(self.of)} weights, one for each part, not all zero")
        if any(isinstance(part, MixtureOptions) for part in self.of):
            raise ValueError("a mixture cannot hold a mixture: list all the parts in one")
        if special := [part.name for part in self.of if part.channels in (1, 2)]:
            raise ValueError(f"{special[0]} gives no picture, so it cannot be part of a mixture")
        if any(part.photons for part in self.of):
            raise ValueError("set photons on the whole mixture, not on a part")
        return self

    @property
    def downscale(self) -> int:
        return math.lcm(*(part.downscale for part in self.of))

    def leaves(self) -> Iterator[DegradationOptions]:
        yield from self.of

    def describe(self) -> str:
        keys = self.shown()
        return described(
            {**keys, "weights": ":".join(f"{weight:g}" for weight in self.weights)} if self.weights else keys
        )
