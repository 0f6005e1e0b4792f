"""The keys of the verbs that turn one file into another: `import`, `export` and `pack`."""

from typing import Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from fire_train.config.degradations import AnyDegradation
from fire_train.config.fields import Location, Options, Whole
from fire_train.config.problems import ProblemName
from fire_train.config.solvers import AnySolver


class PairingOptions(Options):
    """What makes a prior of a network's weights."""

    degradation: AnyDegradation = Field(description="what the network was trained to undo")
    network: dict[str, JsonValue] = Field(
        {}, description="recognised unless named; network.input=adjoint feeds it H^T y"
    )
    solvers: dict[ProblemName, AnySolver] = Field({}, description="the bundle's FiRe settings, per problem")
    licence: str | None = Field(None, max_length=500, description="the weights' licence, recorded in the bundle")

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**values, "network": {"name": values["network"]}} if isinstance(values.get("network"), str) else values


class ImportConfig(PairingOptions):
    recipe: str | None = Field(None, description="take the degradation and settings of this published prior")
    out: Location = Field(description="the bundle to write")


class ExportConfig(Options):
    out: Location = Field(description="the file to write: weights as .pth, .pt, .ckpt, .bin or .safetensors, or .onnx")
    form: Literal["original", "plain", "deepinv"] = Field(
        "original", description="of weights: as they were imported, a bare state dict, or for deepinv's class"
    )

    @model_validator(mode="after")
    def _known_kind(self) -> Self:
        if (suffix := self.out.suffix.lower()) not in (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".onnx"):
            raise ValueError(
                f"out must end in .pth, .pt, .ckpt, .bin, .safetensors or .onnx, but found {self.out.name}"
            )
        if suffix == ".onnx" and self.form != "original":
            raise ValueError("form is for weights, and means nothing to an ONNX file")
        if suffix == ".safetensors" and self.form == "deepinv":
            raise ValueError("deepinv reads no safetensors: end out in .pth")
        return self


class PackConfig(Options):
    out: Location = Field(description="the folder for the shards")
    workers: Whole | None = Field(None, ge=1, le=1024, description="images read at once: one per core")
    shard_size_mb: float = Field(256, gt=0, description="size of a shard")
