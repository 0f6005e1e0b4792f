"""Bundles: a prior in one safetensors file. A checkpoint is a bundle with the optimiser's tensors beside it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fire_train.config.manifest import (
    MAX_HEADER_BYTES,
    METADATA_KEY,
    OPTIMIZER_PREFIX,
    PRIVATE,
    Manifest,
    bundle_in,
    images_file,
    read_manifest,
)
from fire_train.degradations import build_degradation
from fire_train.errors import FireTrainError
from fire_train.networks.restorer import loaded_restorer
from fire_train.prior import Prior
from fire_train.runtime.files import replacing, write_text


def save_bundle(prior: Prior, path: Path | str, optimizer: Mapping[str, Tensor] | None = None, **more: Any) -> None:
    """Write `prior`. `more` holds further entries of the manifest, such as `scores`."""
    described = {"network": prior.restorer.options, "degradation": prior.degradation.options}
    manifest = Manifest.check({**described, "settings": prior.stored, "provenance": prior.provenance, **more}).plain()
    private = {key: value for key in PRIVATE if (value := manifest["provenance"].pop(key, None))}
    if "training" in manifest and "data_fingerprint" in private:  # a checkpoint must know its data wherever it goes
        manifest["provenance"]["data_fingerprint"] = private["data_fingerprint"]
    text = json.dumps(manifest, separators=(",", ":"))
    assert len(text) < MAX_HEADER_BYTES
    tensors = {
        **prior.restorer.tensors(),
        **{OPTIMIZER_PREFIX + name: value for name, value in (optimizer or {}).items()},
    }
    tensors = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    with replacing(Path(path)) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {METADATA_KEY: text}))
        if private:
            write_text(images_file(Path(path)), json.dumps(private))
        else:
            images_file(Path(path)).unlink(missing_ok=True)


def read_tensors(path: Path, optimizer: bool = False) -> dict[str, Tensor]:
    """The network's tensors, or the optimiser's."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in list(file.keys()) if name.startswith(OPTIMIZER_PREFIX) == optimizer]
            return {name.removeprefix(OPTIMIZER_PREFIX): file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise FireTrainError(f"{path} is damaged: {error}. Copy it again.") from error


def load_bundle(path: Path | str, device: torch.device | str = "cpu", precision: str = "fp32") -> Prior:
    """The prior in a bundle, checkpoint or run's folder, or the shipped one by its name. It is frozen.

    `precision="auto"` is the command line's fast path.
    """
    path = bundle_in(path)
    manifest = read_manifest(path)
    restorer = loaded_restorer(manifest.network, read_tensors(path), str(path))
    prior = Prior(restorer, build_degradation(manifest.degradation), manifest.settings, manifest.provenance)
    return prior.requires_grad_(False).eval().place(device, precision)
