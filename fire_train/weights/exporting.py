"""`fire-train export`: a bundle's network in a form that other programs load."""

import io
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fire_train.config.files import ExportConfig
from fire_train.config.manifest import Manifest, Wrapping, read_manifest
from fire_train.errors import FireTrainError
from fire_train.runtime.files import replacing
from fire_train.weights.bundle import load_bundle, read_tensors

PLAIN_IN_DEEPINV = ("DRUNet", "SCUNet")


def export(bundle: Path, config: ExportConfig) -> None:
    if config.out.suffix.lower() == ".onnx":
        from fire_train.weights.onnx import write_onnx

        return write_onnx(load_bundle(bundle).restorer, config.out)
    manifest, tensors = read_manifest(bundle), read_tensors(bundle)
    wrapping = (config.form == "original" and manifest.provenance.wrapping) or Wrapping.check({})
    if config.form == "deepinv":
        tensors, wrapping = _for_deepinv(manifest, tensors)
    return write_state_dict(tensors, config.out, wrapping)


def _for_deepinv(manifest: Manifest, tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], Wrapping]:
    """As the `pretrained` argument of its class reads them."""
    name = manifest.network.title
    if name.lower() == "restormer" or name == "SwinIR":
        return tensors, Wrapping.check({"under": ["params"]})
    if name in PLAIN_IN_DEEPINV:
        return tensors, Wrapping.check({})
    if name == "DnCNN" and manifest.network.side_input is None and not any("running_mean" in key for key in tensors):
        return _as_deepinvs_dncnn(tensors), Wrapping.check({})
    raise FireTrainError(
        f"deepinv has no class for this {name}. Export it as NAME.onnx, or use load_bundle(...).as_denoiser()."
    )


def _as_deepinvs_dncnn(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """KAIR's subtracts its last layer from the image and deepinv's adds it, so that layer changes sign."""
    layers = sorted({int(key.split(".")[1]) for key in tensors})
    names = dict(zip(layers, ["in_conv", *(f"conv_list.{n}" for n in range(len(layers) - 2)), "out_conv"], strict=True))
    parts = ((int(key.split(".")[1]), key.split(".")[2], tensor) for key, tensor in tensors.items())
    return {f"{names[layer]}.{kind}": -tensor if layer == layers[-1] else tensor for layer, kind, tensor in parts}


def write_state_dict(tensors: dict[str, Tensor], path: Path, wrapping: Wrapping | None = None) -> None:
    """As safetensors if `path` ends so, which has no room for outer keys, and else as `torch.load` reads it."""
    prefix, under = (wrapping.prefix, wrapping.under) if wrapping else ("", [])
    content: Any = {
        prefix + key: t.detach().cpu().clone(memory_format=torch.contiguous_format) for key, t in tensors.items()
    }
    if path.suffix.lower() == ".safetensors":
        data = safetensors.torch.save(content)
    else:
        for key in reversed(under):
            content = {key: content}
        torch.save(content, buffer := io.BytesIO())  # torch.save reports a full disk as an internal error
        data = buffer.getvalue()
    with replacing(path) as draft:
        draft.write_bytes(data)
