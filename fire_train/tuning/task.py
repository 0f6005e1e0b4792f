"""What is tuned: one method on one problem at one noise level, over all the problem's kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fire_train.cells import Cell
from fire_train.config.learned import SCHEDULE, learned_values
from fire_train.config.operators import CameraShakeOptions, MotionBlurOptions
from fire_train.config.settings import Stored
from fire_train.config.tuning import Budget
from fire_train.degradations import build_degradation
from fire_train.evaluation.cases import Case
from fire_train.evaluation.metrics import Protocol
from fire_train.evaluation.probes import probe
from fire_train.evaluation.scoring import Scorer, mean_psnr
from fire_train.methods import Method, Plan
from fire_train.runtime.files import digest_of
from fire_train.tuning.crops import crops_of

LEARNING_CROPS = 96
CHECKING_CROPS, CHECKING_SIZE = 6, 128

Settings = list[Any]  # one solver's options, for each prior


@dataclass(frozen=True)
class Task:
    method: Method
    cells: Sequence[Cell]
    images: Sequence[Case]
    budget: Budget
    device: torch.device

    @cached_property
    def crops(self) -> list[Case]:
        """They score the trials."""
        return self._crops(self.budget.crops, self.budget.crop_size, self.budget.seed)

    @cached_property
    def learning_crops(self) -> list[Case]:
        crops = self._crops(LEARNING_CROPS, self.budget.crop_size, self.budget.seed + 1)
        return [replace(crop, gray=self.gray) for crop in crops]

    @cached_property
    def checking_crops(self) -> list[Case]:
        """Larger ones that chose nothing. Much of a small crop's error lies where the blur wraps around."""
        count, side = min(CHECKING_CROPS, self.budget.crops), max(CHECKING_SIZE, self.budget.crop_size)
        return [replace(crop, gray=self.gray) for crop in self._crops(count, side, self.budget.seed + 2)]

    def _crops(self, count: int, side: int, seed: int) -> list[Case]:
        """A physics that was made for one size meets whole images."""
        whole = (source := self.cells[0].problem.physics) is not None and source.is_fixed
        return crops_of(self.images, min(count, len(self.images)) if whole else count, 10**9 if whole else side, seed)

    @property
    def gray(self) -> bool:
        return self.crops[0].gray

    @property
    def noise(self) -> float:
        return self.cells[0].level(self.gray)

    @cached_property
    def practice(self) -> list[Cell]:
        """The default kernel only stands for the user's, so each crop gets a camera shake of its own in its place."""
        first, options = self.cells[0], self.cells[0].degradation.options
        if not isinstance(options, MotionBlurOptions):
            return list(self.cells)
        shakes = CameraShakeOptions.check({"noise": options.noise, "photons": options.photons})
        return [replace(first, degradation=build_degradation(shakes))]

    def plan(self, settings: Settings | None = None) -> Plan:
        """With what the user typed laid over them. Without `settings`, with those that the bundles have."""
        return self.method.plan(self.practice[0], self.gray, settings)

    def scores(self, settings: Settings, crops: Sequence[Case] = ()) -> tuple[float, float]:
        """The crops' mean PSNR as restored and as degraded. The kernels take the crops in turn."""
        plan, scorer, rows = self.plan(settings), Scorer(Protocol(), self.device, brief=True), []
        crops = crops or self.crops
        for n, cell in enumerate(self.practice):
            own = crops[n :: len(self.practice)] or [crops[n % len(crops)]]
            rows += [row for row, _ in scorer.score(replace(plan, cell=cell), own, self.budget.seed)]
        return mean_psnr(rows), mean_psnr(rows, "input_psnr")

    def free_values(self, settings: Settings) -> list[dict[str, list[float]]]:
        """For each prior, the learned keys that the user left open. The first prior holds those that all share."""
        typed, free = set(self.method.options.solver.own), []
        for n, (own, prior) in enumerate(zip(settings, self.method.options.prior, strict=False)):
            fixed = typed | {SCHEDULE + key for key in prior.override.schedule.plain()}
            values = learned_values(own, fixed)
            free.append({key: v for key, v in values.items() if not n or key == "gamma" or key.startswith(SCHEDULE)})
        return free

    def entries(self, settings: Settings, trials: int, steps: int) -> list[Stored]:
        """For each bundle."""
        shared = {key: value for key, value in settings[0] if key not in ("gamma", "degradation")}
        purpose = {"problem": self.cells[0].name, "noise": self.noise, "ensemble": self.method.ensemble}
        how = {"origin": "tuning", "trials": trials, "steps": steps, "operators": [c.operator for c in self.cells]}
        return [Stored.check({**purpose, **how, "solver": own.changed(**shared)}) for own in settings]

    @cached_property
    def digest(self) -> str:
        """Trials are reused only where they would score the same."""
        typed = [self.method.options.solver.plain(), [prior.override.plain() for prior in self.method.options.prior]]
        scored = [self.budget.seed, self.device.type, [crop.digest for crop in self.crops]]
        scored += [probe(self.cells[0].degradation, self.gray, self.crops[0].size, self.device)]
        bare = replace(self.plan(), settings=[self.method.kind.check({})], priors=self.method.members)
        return digest_of([bare.digest, [cell.operator for cell in self.cells], typed, scored])[:12]
