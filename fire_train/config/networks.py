"""The keys under `network`. Their bounds are also the limit on what a bundle's manifest can ask for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from fire_train.config.fields import Many, Options, Whole
from fire_train.registry import NETWORKS


class NetworkOptions(Options):
    """What every network has. A plug-in's options derive from this."""

    memory: ClassVar[bool] = False
    """Whether its last argument is a dictionary in which it keeps tensors between the calls of a solve."""

    name: str
    input: Literal["y", "adjoint", "inverse"] = Field(
        "y", description="the network sees the measurement y, H^T y, or a regularised inverse of H"
    )

    @property
    def title(self) -> str:
        return getattr(self, "architecture", self.name)

    @property
    def side_input(self) -> str | None:
        """What the network is told beside the image: `mask`, `noise_level` or nothing."""
        return None

    @property
    def upscale(self) -> int:
        return 1


@NETWORKS.declare
class RestormerOptions(NetworkOptions):
    name: str = "restormer"
    width: Whole = Field(48, ge=2, le=256, multiple_of=2, description="channels at full resolution")
    blocks: Many[Annotated[Whole, Field(ge=1, le=32)]] = Field(
        [4, 6, 6, 8], min_length=4, max_length=4, description="blocks per level"
    )
    refinement: Whole = Field(4, ge=0, le=32, description="blocks after the decoder")
    heads: Many[Annotated[Whole, Field(ge=1, le=64)]] = Field(
        [1, 2, 4, 8], min_length=4, max_length=4, description="attention heads per level"
    )
    expansion: float = Field(2.66, ge=0.5, le=8, description="hidden width of the feed-forward part, per channel")

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if any(self.width * 2**level % heads for level, heads in enumerate(self.heads)):
            raise ValueError(f"heads {self.heads} must divide the levels' widths, {self.width} doubled each time")
        return self


@NETWORKS.declare
class LamaOptions(NetworkOptions):
    name: str = "lama"
    width: Whole = Field(64, ge=4, le=128, multiple_of=4, description="channels at full resolution")
    blocks: Whole = Field(18, ge=1, le=36, description="Fourier residual blocks")
    downsamplings: Whole = Field(3, ge=1, le=4, description="halvings before the blocks")

    @property
    def side_input(self) -> str:
        return "mask"


@NETWORKS.declare
class UNetOptions(NetworkOptions):
    name: str = "unet"
    width: Whole = Field(64, ge=4, le=256, description="channels at half resolution, doubled at each coarser level")
    blocks: Many[Annotated[Whole, Field(ge=1, le=32)]] = Field(
        [2, 6], min_length=1, max_length=4, description="residual blocks per level, on the way down and again up"
    )

    @property
    def side_input(self) -> str:
        return "noise_level"


@NETWORKS.declare
class MemoryUNetOptions(UNetOptions):
    memory: ClassVar[bool] = True
    name: str = "memory_unet"
    width: Whole = Field(24, ge=4, le=256, multiple_of=4, description="channels at full resolution, doubled per level")
    blocks: Many[Annotated[Whole, Field(ge=1, le=32)]] = Field(
        [1, 1, 1], min_length=1, max_length=4, description="residual blocks per level, on the way down and again up"
    )


@NETWORKS.declare
class ImportedOptions(NetworkOptions):
    """A network that `fire-train import` recognised. Its sizes are those of its tensors."""

    name: str = "imported"
    architecture: str = Field(max_length=64, description="spandrel's name for it")
    scale: Whole = Field(1, ge=1, le=16, description="output size over input size")
    takes: Literal["mask", "noise_level"] | None = Field(None, description="what it is told beside the image")

    @property
    def side_input(self) -> str | None:
        return self.takes

    @property
    def upscale(self) -> int:
        return self.scale


def by_name(registry: Any) -> BeforeValidator:
    """Validate a group of keys with the options class that its `name` picks."""

    def choose(values: Any) -> Any:
        if isinstance(values, Options):
            return values
        name = values.get("name") if isinstance(values, dict) else values
        if not isinstance(name, str):
            raise ValueError(f"which {registry.kind}? Name one of {', '.join(registry.options)}")
        return registry.find(name).model_validate(values)

    return BeforeValidator(choose)


AnyNetwork = Annotated[SerializeAsAny[NetworkOptions], by_name(NETWORKS)]
