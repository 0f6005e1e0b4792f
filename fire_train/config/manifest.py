"""The JSON manifest in a bundle's header. Reading it needs no torch and reads no tensor."""

import base64
import json
import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from fire_train.config.degradations import AnyDegradation, check_pair
from fire_train.config.fields import Options, Text
from fire_train.config.migrations import from_format_2
from fire_train.config.networks import AnyNetwork
from fire_train.config.settings import Stored
from fire_train.config.solvers import DegradingOptions
from fire_train.errors import FireTrainError
from fire_train.runtime.downloads import fetch_latest

FORMAT = 3
BUNDLE = "prior.safetensors"
METADATA_KEY = "fire_train"
OPTIMIZER_PREFIX = "optimizer/"
MAX_HEADER_BYTES = 16_000_000
SKETCH_BYTES, MOST_SKETCHES = 16, 300_000

PRIVATE = ("data_fingerprint", "trained_on", "tuned_on")  # they tell whether an image was in the data


def _whole_sketches(text: str) -> str:
    if len(base64.b64decode(text, validate=True)) % SKETCH_BYTES:
        raise ValueError(f"expected sketches of {SKETCH_BYTES} bytes each")
    return text


Sketches = Annotated[str, AfterValidator(_whole_sketches)]


class Wrapping(Options):
    """How imported weights lay in their file, so that `export` can write them the same way."""

    under: list[Text] = Field([], max_length=4, description="the keys that lead to the state dict, such as params")
    prefix: Text = Field("", description="of each tensor's name, such as generator.")


class Provenance(Options):
    """Where a prior came from. It names no local file. The entries in `PRIVATE` are kept beside a bundle."""

    recipe: Text | None = None
    preset: Text | None = None
    steps: int = Field(0, ge=0)
    seed: int | None = None
    data_fingerprint: Text | None = None
    data_images: int | None = None
    starting_weights: Text = "scratch"
    licence: Text | None = None
    wrapping: Wrapping | None = None
    kept_step: int | None = Field(None, description="the step whose weights were the best as a prior")
    trained_on: Sketches = ""
    tuned_on: Sketches = ""

    def shown(self) -> dict[str, Any]:
        counts = {key: len(base64.b64decode(getattr(self, key))) // SKETCH_BYTES for key in ("trained_on", "tuned_on")}
        return {**self.plain(), **{key: f"{count} known images" for key, count in counts.items()}}


class TrainingState(Options):
    """What a checkpoint holds beyond a bundle, apart from the optimiser's tensors."""

    micro_batch: int = Field(ge=1)
    skipped: int = Field(ge=0)


class Manifest(Options):
    format: int = FORMAT
    network: AnyNetwork
    degradation: AnyDegradation
    settings: list[Stored] = Field([], max_length=2000)
    scores: dict[Text, dict[Text, float]] = {}
    provenance: Provenance = Field(default_factory=Provenance)
    training: TrainingState | None = None

    @model_validator(mode="after")
    def _self_contained(self) -> Self:
        overrides = (entry.solver.degradation for entry in self.settings if isinstance(entry.solver, DegradingOptions))
        narrowed = [override.applied(self.degradation) for override in overrides]
        for degradation in (self.degradation, *narrowed):
            check_pair(self.network, degradation)
            if any(getattr(part, "kernel", None) for part in degradation.leaves()):
                raise ValueError("a bundle holds its kernels' values, not their paths")
        return self


def _read_header(path: Path) -> dict[str, Any]:
    """A safetensors header: its length in 8 bytes, then JSON. The library would import numpy for this."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
            length = int.from_bytes(start[:8], "little")
            if start[8:] != b"{":
                raise FireTrainError(
                    f"{path} is not a prior bundle. If it holds weights, `fire-train import` makes one."
                )
            if length > MAX_HEADER_BYTES:
                raise FireTrainError(f"{path} is not a prior bundle: its header is over {MAX_HEADER_BYTES:,} bytes.")
            header = json.loads(b"{" + file.read(max(length - 1, 0)))
        whole = 8 + length + max((entry["data_offsets"][1] for entry in _tensors(header).values()), default=0)
        if (size := path.stat().st_size) != whole:
            raise FireTrainError(
                f"{path} is truncated or damaged: it has {size:,} bytes, not {whole:,}. Copy it again."
            )
    except IsADirectoryError as error:
        raise FireTrainError(f"{path} is a folder. A run's bundle is {path / BUNDLE}.") from error
    except OSError as error:
        raise FireTrainError(f"Cannot read the bundle {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FireTrainError(f"{path} is truncated or damaged: its header is unreadable. Copy it again.") from error
    return header


def _tensors(header: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def shipped_bundles() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "priors").glob("*.safetensors"))}


def bundle_in(path: Path | str) -> Path:
    """A run's folder stands for its bundle, and a shipped prior's name for its file, unless a file has that name."""
    if str(path).startswith("hf://"):
        return fetch_latest(str(path))
    path = Path(path).expanduser()
    if str(path) in shipped_bundles() and not path.is_file() and not (path / BUNDLE).is_file():
        return shipped_bundles()[str(path)]
    return path / BUNDLE if path.is_dir() else path


def images_file(bundle: Path) -> Path:
    """Where the fingerprints of a bundle's images are kept, so that sharing the bundle does not share them."""
    return bundle.with_name(f"{bundle.name.removesuffix('.safetensors')}.images.json")


def is_bundle(path: Path) -> bool:
    try:
        return METADATA_KEY in (_read_header(path).get("__metadata__") or {})
    except FireTrainError:
        return False


def stored_values(path: Path) -> int:
    """How many numbers the bundle's network holds."""
    tensors = _tensors(_read_header(path))
    return sum(math.prod(entry["shape"]) for name, entry in tensors.items() if not name.startswith(OPTIMIZER_PREFIX))


def read_manifest(path: Path) -> Manifest:
    metadata = _read_header(path).get("__metadata__") or {}
    if METADATA_KEY not in metadata:
        raise FireTrainError(
            f"{path} holds tensors but is not a prior bundle. `fire-train import` makes one from weights."
        )
    try:
        values = json.loads(metadata[METADATA_KEY])
        version = int(values["format"])
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
        raise FireTrainError(f"{path} is damaged: its manifest is unreadable.") from error
    if version > FORMAT:
        raise FireTrainError(
            f"{path} has bundle format {version}, newer than this release's {FORMAT}. Upgrade fire-train."
        )
    try:
        values = from_format_2(values) if version < FORMAT else values
        return Manifest.check({**values, "provenance": {**_private(path), **values.get("provenance", {})}})
    except (FireTrainError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FireTrainError(f"The manifest of {path} cannot be used.\n{error}") from None


def _private(path: Path) -> dict[str, Any]:
    if not (file := images_file(path)).exists():
        return {}
    try:
        return {key: value for key, value in json.loads(file.read_bytes()).items() if key in PRIVATE}
    except (OSError, ValueError, AttributeError) as error:
        raise FireTrainError(f"{file} is unreadable. Copy it again, or delete it and do without its marks.") from error
