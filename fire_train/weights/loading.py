"""From the names that a command was given to priors on the device. Each is loaded once."""

from collections.abc import Mapping
from pathlib import Path

import torch

from fire_train.config.manifest import bundle_in, shipped_bundles
from fire_train.config.recipes import shipped_recipes
from fire_train.errors import FireTrainError, nearest
from fire_train.prior import Prior
from fire_train.weights.bundle import load_bundle
from fire_train.weights.importing import DownloadFailed, published_prior


class MissingWeights(FireTrainError):
    """A prior is known, but its file is not there."""


class PriorLoader:
    """`bundles` holds short names for files."""

    def __init__(self, device: torch.device, precision: str, bundles: Mapping[str, Path] | None = None) -> None:
        self.device, self.precision, self.bundles = device, precision, bundles or {}
        self.loaded: dict[str, Prior | MissingWeights | None] = {"identity": None}

    def __call__(self, name: str) -> Prior | None:
        """None for the identity."""
        if name not in self.loaded:
            self.loaded[name] = self._load(name)
        if isinstance(prior := self.loaded[name], MissingWeights):
            raise prior
        return prior

    def _load(self, name: str) -> Prior | MissingWeights:
        published = shipped_recipes("priors")
        if name in published and name not in self.bundles:
            try:
                return published_prior(name).place(self.device, self.precision)
            except DownloadFailed as error:
                return MissingWeights(str(error))
        if (path := bundle_in(self.bundles.get(name, name))).exists():
            return load_bundle(path, self.device, self.precision)
        if path.is_absolute():
            return MissingWeights(f"There is no bundle {path}.")
        known = ["identity", *shipped_bundles(), *published, *self.bundles]
        raise FireTrainError(
            f"There is no prior named {name}. Did you mean {nearest(name, known)}?\n"
            f"Give a bundle, or one of {', '.join(known)}."
        )
