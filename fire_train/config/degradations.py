"""What the options of all degradations share, and which networks a degradation suits."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, SerializeAsAny

from fire_train.config.fields import Fraction, Options, Range
from fire_train.config.networks import NetworkOptions, by_name
from fire_train.errors import FireTrainError
from fire_train.registry import DEGRADATIONS

Photons = Annotated[float, Field(gt=0, le=1e9)]


class DegradationOptions(Options):
    """What every degradation has. A plug-in's options derive from this."""

    masks: ClassVar[bool] = False
    """Whether H is a mask, which is what an inpainting network needs."""
    linear: ClassVar[bool] = True
    channels: ClassVar[int | None] = None
    """What H needs, if not any picture: 1 for gray, 2 for a complex image, 3 for RGB."""
    strength_key: ClassVar[str | None] = None
    """The range that a schedule's strength multiplies."""
    smooth: ClassVar[bool] = False
    """Whether a gradient can weaken it as far as need be."""

    name: str
    noise: Range[Fraction] = Field((0.0, 0.0), description="standard deviation of added Gaussian noise; white is 1")
    photons: Photons | None = Field(None, description="add photon noise, with this many photons at white")

    @property
    def downscale(self) -> int:
        return 1

    @property
    def like(self) -> str:
        """As a problem, the standard one whose stored settings it borrows."""
        return "inpainting" if self.masks else f"sr{min(self.downscale, 4)}" if self.downscale > 1 else "blur"

    def strongest(self) -> dict[str, Any]:
        """The keys that fix its strength at the most that was trained, so that a schedule alone decides it."""
        return {self.strength_key: getattr(self, self.strength_key)[1]} if self.strength_key else {}

    def caption(self) -> str:
        """Its operator, for a table."""
        return described({key: value for key, value in self.shown().items() if key not in ("noise", "photons")})

    @property
    def one_size(self) -> bool:
        """Whether all samples' measurements have the same size."""
        return len({part.downscale for part in self.leaves()}) == 1

    def leaves(self) -> Iterator["DegradationOptions"]:
        """The degradations that a sample can really get."""
        yield self

    def shown(self) -> dict[str, Any]:
        """The keys as other people may see them: no folders, and a count in place of kernels' values."""
        keys = {key: _shown(value) for key, value in self if value not in (None, [], (0, 0))}
        count = len(keys.get("values", []))
        return {**keys, "values": f"{count} kernel{'s' * (count > 1)}"} if count else keys

    def describe(self) -> str:
        return described(self.shown())


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return value.shown() if isinstance(value, DegradationOptions) else value.name if isinstance(value, Path) else value


def described(value: Any) -> str:
    if isinstance(value, dict):
        keys = ", ".join(f"{key} {described(value[key])}" for key in value if key != "name")
        return value["name"] + f" ({keys})" * bool(keys)
    if isinstance(value, list):
        is_range = len(value) == 2 and not isinstance(value[0], dict | str)
        return (" to " if is_range else " or ").join(dict.fromkeys(map(described, value)))
    return f"{value:g}" if isinstance(value, float) else str(value)


AnyDegradation = Annotated[SerializeAsAny[DegradationOptions], by_name(DEGRADATIONS)]


class MeasuredOptions(DegradationOptions):
    """H is the operator of whichever problem is being solved. It has no name to type, as nothing can train on it."""

    name: str = "the problem's operator"


def check_pair(network: NetworkOptions, degradation: DegradationOptions) -> None:
    """Refuse a network and a degradation that cannot make a prior."""
    if isinstance(degradation, MeasuredOptions):  # the pair is known only with the problem
        return
    name = network.title
    if degradation.channels in (1, 2) and network.input == "y":
        raise FireTrainError(f"{degradation.name} gives no picture for {name} to see. Set network.input=inverse.")
    unmasked = [part.name for part in degradation.leaves() if not part.masks]
    if network.side_input == "mask" and unmasked:
        raise FireTrainError(
            f"{name} fills the holes of a mask, so it cannot undo {unmasked[0]}. "
            "Use degradation=pixel_mask or brush_mask."
        )
    if network.upscale > 1 and network.upscale != degradation.downscale:
        raise FireTrainError(
            f"{name} enlarges {network.upscale} times, but {degradation.name} reduces {degradation.downscale} times. "
            f"Use degradation=downsample degradation.factor={network.upscale}."
        )
    if network.input == "y" and not degradation.one_size:
        raise FireTrainError("The parts of this mixture give images of different sizes. Set network.input=inverse.")
    if network.input != "y" and (network.upscale > 1 or not all(part.linear for part in degradation.leaves())):
        raise FireTrainError(
            f"network.input={network.input} needs a linear degradation and a network that keeps the image's size."
        )
