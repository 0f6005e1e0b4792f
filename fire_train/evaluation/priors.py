"""From the names in an evaluation's configuration to priors on the device. Each is loaded once."""

from collections.abc import Mapping
from pathlib import Path

import torch

from fire_train.config.evaluation import MethodOptions
from fire_train.config.manifest import bundle_in
from fire_train.config.recipes import shipped_recipes
from fire_train.errors import FireTrainError, nearest
from fire_train.prior import Prior
from fire_train.runtime.terminal import say
from fire_train.solvers.methods import Method
from fire_train.weights.bundle import load_bundle
from fire_train.weights.importing import DownloadFailed, published_prior


class PriorShelf:
    def __init__(self, bundles: Mapping[str, Path], device: torch.device, precision: str) -> None:
        self.bundles, self.device, self.precision = bundles, device, precision
        self.loaded: dict[str, Prior | None] = {"identity": None}
        self.absent: dict[str, FireTrainError] = {}

    def method(self, label: str, options: MethodOptions, may_be_missing: bool = False) -> Method:
        """A row of a recipe's table may lack its weights. A prior that was asked for by itself may not."""
        names = [prior.name for prior in options.prior]
        for name in names:
            if name not in self.loaded and name not in self.absent:
                self._load(name)
                if name in self.absent and may_be_missing:
                    say(str(self.absent[name]))
        lacking = [name for name in names if name in self.absent]
        if lacking and not may_be_missing:
            raise self.absent[lacking[0]]
        if lacking:
            return Method(label, options, [], "no weights for " + ", ".join(Path(name).name for name in lacking))
        return Method(label, options, [self.loaded[name] for name in names])

    def _load(self, name: str) -> None:
        path, published = bundle_in(self.bundles.get(name, Path(name))), shipped_recipes("priors")
        if name in published and name not in self.bundles:
            try:
                self.loaded[name] = published_prior(name).place(self.device, self.precision)
            except DownloadFailed as error:
                self.absent[name] = error
        elif path.exists():
            self.loaded[name] = load_bundle(path, self.device, self.precision)
        elif path.is_absolute():
            self.absent[name] = FireTrainError(f"There is no bundle {path}.")
        else:
            known = ["identity", *published, *self.bundles]
            raise FireTrainError(
                f"There is no prior named {name}. Did you mean {nearest(name, known)}?\n"
                f"Give a bundle, or one of {', '.join(known)}."
            )
