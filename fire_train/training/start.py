"""The prior that a run starts from, and which of its layers train."""

from pathlib import Path

from fire_train.config.manifest import Provenance, bundle_in, is_bundle, read_manifest, shipped_bundles
from fire_train.config.settings import ORIGINS, Stored, from_recipe, merged
from fire_train.config.training import TrainConfig
from fire_train.degradations import Degradation
from fire_train.errors import FireTrainError, nearest
from fire_train.networks.restorer import loaded_restorer, scratch_restorer
from fire_train.prior import Prior
from fire_train.weights.importing import read_any_weights
from fire_train.weights.published import PUBLISHED, fetch_published

WITHOUT_A_DOWNLOAD = "Give a local copy with init=FILE, or try preset=demo, which downloads nothing."


def starting_prior(config: TrainConfig, degradation: Degradation) -> Prior:
    stored = from_recipe(config.solvers, config.degradation)
    if config.init == "scratch":
        restorer, origin = scratch_restorer(config.network, config.seed), Provenance.check({})
    else:
        tensors, origin = read_any_weights(path := _weights_file(config.init))
        stored += _inherited(path, degradation)
        restorer = loaded_restorer(config.network, tensors, config.init)
    known = {"recipe": config.recipe, "preset": config.preset and Path(config.preset).stem, "seed": config.seed}
    if config.init in PUBLISHED:
        known |= {"starting_weights": config.init, "licence": PUBLISHED[config.init].licence}
    return Prior(restorer, degradation, merged(stored), Provenance.check({**origin.plain(), **known}))


def _inherited(path: Path, degradation: Degradation) -> list[Stored]:
    """The settings of a bundle with the same degradation, which suit it better than the recipe's do."""
    if not is_bundle(path) or (manifest := read_manifest(path)).degradation.plain() != degradation.options.plain():
        return []
    untuned: dict[str, object] = {
        "origin": "training",
        "trials": None,
        "steps": None,
        "operators": [],
    }  # they were for other weights
    ranked = sorted((entry for entry in manifest.settings if not entry.ensemble), key=lambda e: ORIGINS.index(e.origin))
    return [e.model_copy(update=untuned) if e.origin == "tuning" else e for e in ranked]


def _weights_file(init: str) -> Path:
    if init in PUBLISHED:
        return fetch_published(init, WITHOUT_A_DOWNLOAD)
    if not (path := bundle_in(init)).exists():
        names = ["scratch", *shipped_bundles(), *PUBLISHED]
        raise FireTrainError(
            f"init: there is no file {path}. Did you mean {nearest(Path(init).name, names)}?\n"
            f"Give a weights file, a bundle, or one of {', '.join(names)}."
        )
    return path


def choose_trained_layers(prior: Prior, config: TrainConfig) -> None:
    network = prior.restorer.network
    prior.train().requires_grad_(config.trainable == "all")
    if config.trainable == "last4":
        for convolution in network.last_convolutions():  # type: ignore[operator]
            convolution.requires_grad_(True)
