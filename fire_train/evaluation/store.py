"""Finished rows on disk, each under a digest of all that it depends on. This is how an evaluation resumes."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from fire_train import __version__
from fire_train.evaluation.cases import Case
from fire_train.evaluation.methods import Plan
from fire_train.evaluation.priors import weights_digest
from fire_train.evaluation.scoring import Row, Scorer
from fire_train.files import write_text
from fire_train.images import write_image
from fire_train.registry import plugin_digests


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class RowStore:
    def __init__(self, folder: Path, scorer: Scorer) -> None:
        self.folder = folder
        self.common = [
            __version__,
            plugin_digests,
            asdict(scorer.protocol),
            scorer.lpips is not None,
            scorer.device.type,
        ]
        self.weights: dict[int, str] = {}
        self.plans: dict[tuple[str, str], str] = {}

    def add_plan(self, plan: Plan) -> None:
        for prior in plan.priors:
            if id(prior.restorer) not in self.weights:
                self.weights[id(prior.restorer)] = weights_digest(prior)
        priors = [[self.weights[id(p.restorer)], p.restorer.bf16, p.degradation.options.plain()] for p in plan.priors]
        measured = plan.degradation.options
        mask = hashlib.sha256(measured.file.read_bytes()).hexdigest() if hasattr(measured, "file") else None
        named = [plan.label, plan.problem.name]
        self.plans[plan.label, plan.problem.name] = _digest(
            [self.common, named, plan.solver, plan.settings, plan.conditioned, priors, measured.plain(), mask]
        )

    def key(self, method: str, problem: str, case: Case, seed: int) -> str:
        return _digest([self.plans[method, problem], case.name, case.digest, seed])

    def fingerprint(self, parts: list[object]) -> str:
        return _digest(parts)

    def has(self, key: str) -> bool:
        return (self.folder / f"{key}.json").exists() and self.picture(key).exists()

    def picture(self, key: str) -> Path:
        return self.folder / f"{key}.png"

    def put(self, key: str, row: Row, picture: np.ndarray) -> None:
        write_image(self.picture(key), picture)
        write_text(self.folder / f"{key}.json", json.dumps(asdict(row)))

    def get(self, key: str) -> Row:
        return Row(**json.loads((self.folder / f"{key}.json").read_bytes()))
