"""Finished rows on disk, each under a digest of all that it depends on. This is how an evaluation resumes."""

import json
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import numpy as np

from fire_train.evaluation.cases import Case
from fire_train.evaluation.probes import probe
from fire_train.evaluation.scoring import Row, Scorer
from fire_train.images.files import write_image
from fire_train.methods import Plan
from fire_train.runtime.files import digest_of, write_text

PROBE_SIZE = (48, 48)


class RowStore:
    def __init__(self, folder: Path, scorer: Scorer) -> None:
        self.folder = folder
        self.common = [asdict(scorer.protocol), scorer.lpips is not None, scorer.device.type]
        self.probe = cache(partial(probe, device=scorer.device))

    def key(self, plan: Plan, case: Case, seed: int) -> str:
        own = [self.probe(p.degradation, False, PROBE_SIZE) for p in plan.priors if not p.is_conditioned]
        probes = [self.probe(plan.cell.degradation, case.gray, case.size), *own]
        return digest_of([self.common, plan.label, plan.digest, probes, case.name, case.digest, seed])

    def has(self, key: str) -> bool:
        return (self.folder / f"{key}.json").exists() and self.picture(key).exists()

    def picture(self, key: str) -> Path:
        return self.folder / f"{key}.png"

    def put(self, key: str, row: Row, picture: np.ndarray) -> None:
        write_image(self.picture(key), picture)
        write_text(self.folder / f"{key}.json", json.dumps(asdict(row)))

    def get(self, key: str) -> Row:
        return Row(**json.loads((self.folder / f"{key}.json").read_bytes()))
