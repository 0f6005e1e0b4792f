"""Other people's networks as priors: `fire-train import`, and the paper's priors by name."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fire_train.config.degradations import check_pair
from fire_train.config.fields import Options
from fire_train.config.files import PairingOptions
from fire_train.config.layers import overlay
from fire_train.config.manifest import Provenance, is_bundle, read_manifest, shipped_bundles
from fire_train.config.networks import AnyNetwork
from fire_train.config.recipes import published_pairing
from fire_train.config.settings import from_recipe
from fire_train.degradations import build_degradation
from fire_train.errors import FireTrainError
from fire_train.networks.restorer import detect_network, loaded_restorer
from fire_train.prior import Prior
from fire_train.weights.bundle import read_tensors
from fire_train.weights.files import read_wrapped
from fire_train.weights.published import fetch_published


class DownloadFailed(FireTrainError):
    """A published prior's weights are not on this machine, and could not be fetched."""


class _Network(Options):
    network: AnyNetwork


def read_any_weights(path: Path) -> tuple[Mapping[str, Tensor], Provenance]:
    """The tensors of a weights file or bundle, and what a prior that starts from them should say of them."""
    if is_bundle(path):
        inherited = read_manifest(path).provenance.model_dump(include={"licence", "wrapping", "trained_on", "tuned_on"})
        name = path.stem if path in shipped_bundles().values() else "another bundle"
        return read_tensors(path), Provenance.check({"starting_weights": name, **inherited})
    tensors, wrapping = read_wrapped(path)
    return tensors, Provenance.check({"starting_weights": "a weights file", "wrapping": wrapping})


def import_prior(path: Path, pairing: PairingOptions) -> Prior:
    tensors, origin = read_any_weights(path)
    keys = pairing.network
    if "name" not in keys:
        detected, tensors = detect_network(tensors)
        keys = overlay(detected.plain(), keys)
    network = _Network.check({"network": keys}).network
    check_pair(network, pairing.degradation)
    provenance = Provenance.check({**origin.plain(), "licence": pairing.licence or origin.licence})
    restorer, degradation = loaded_restorer(network, tensors, str(path)), build_degradation(pairing.degradation)
    return (
        Prior(restorer, degradation, from_recipe(pairing.solvers, pairing.degradation), provenance)
        .requires_grad_(False)
        .eval()
    )


def published_prior(name: str) -> Prior:
    """One of the priors in `recipes/priors`, with its weights fetched on first use."""
    weights, keys = published_pairing(name)
    try:
        path = fetch_published(
            weights, f"With a copy of the file, run: fire-train import FILE recipe={name} out={name}.safetensors"
        )
    except FireTrainError as error:
        raise DownloadFailed(str(error)) from error
    return import_prior(path, PairingOptions.check(keys))
