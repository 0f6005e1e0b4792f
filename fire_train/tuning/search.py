"""One search: trials in rounds of one for each device, kept in a file so that it can go on after a kill."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from fire_train.config.solvers import SOLVER_KEYS, Tuned
from fire_train.errors import FireTrainError
from fire_train.rng import derive
from fire_train.runtime.cluster import Cluster
from fire_train.runtime.files import write_text
from fire_train.runtime.terminal import progress
from fire_train.tuning.objective import Objective
from fire_train.tuning.space import Space

Record = dict[str, Any]
RANDOM_TRIALS = 6  # before the sampler trusts its model; the starts count
TRIALS_BEFORE_PRUNING = 3


class _Halving(optuna.pruners.BasePruner):
    """Stops a trial that is behind most of those that reached its stage.

    optuna's own pruners take a trial's best stage for its score, but our stages differ in difficulty.
    """

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        stage, score = max(trial.intermediate_values.items())
        others = (other for other in study.get_trials(deepcopy=False) if other.number != trial.number)
        rivals = [other.intermediate_values[stage] for other in others if stage in other.intermediate_values]
        return len(rivals) >= TRIALS_BEFORE_PRUNING and score < statistics.median(rivals)


@dataclass(frozen=True)
class Search:
    space: Space
    objective: Objective
    path: Path
    cluster: Cluster
    gather: Callable[[Any], list[Any]]

    def run(self, trials: int, minutes: float | None) -> list[Record]:
        """Earlier trials count towards both budgets. A round that would overrun the minutes is not begun."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        records = self.gather(self._read())[0]
        title = f"Tuning {self.space.solver} on {self.space.problem.name}"
        with progress(title, trials, min(len(records), trials)) as advance:
            while len(records) < trials and not (minutes and _overrun(records, minutes)):
                number = len(records) + self.cluster.rank
                new = list(filter(None, self.gather(self._trial(records, number) if number < trials else None)))
                seconds = max(record["seconds"] for record in new) / len(new)
                records += [{**record, "seconds": seconds} for record in new]
                if self.cluster.rank == 0:
                    write_text(self.path, json.dumps(records))
                share = sum(record["seconds"] for record in records) / 60 / minutes if minutes else 0
                expected = min(trials, max(len(records), int(len(records) / share))) if share else trials
                advance(len(new), f"best {best_of(records)['psnr']:.2f} dB", total=expected)
        return records

    def _read(self) -> list[Record]:
        try:
            return json.loads(self.path.read_bytes()) if self.path.exists() else []
        except (OSError, ValueError) as error:
            raise FireTrainError(f"Cannot read the trials in {self.path}. Delete it to search again.") from error

    def _study(self, records: list[Record], number: int) -> optuna.Study:
        """Built anew for each trial, so that a trial follows from the seed and the records alone."""
        seed = derive(self.objective.seed, "trial", number) % 2**32
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=RANDOM_TRIALS),
            pruner=_Halving(),
        )
        study.add_trials(
            optuna.trial.create_trial(
                state=TrialState.PRUNED if record["pruned"] else TrialState.COMPLETE,
                value=None if record["pruned"] else record["psnr"],
                params=record["params"],
                distributions={name: json_to_distribution(text) for name, text in record["distributions"].items()},
                intermediate_values=dict(enumerate(record["stages"])),
            )
            for record in records
        )
        if number < len(starts := list(self.space.starts())):
            study.enqueue_trial(starts[number])
        return study

    def _trial(self, records: list[Record], number: int) -> Record:
        started, trial = time.perf_counter(), self._study(records, number).ask()
        entries, stages, pruned = self.space.suggest(trial), [], False
        typed: str | None = self.space.method.options.solver.output
        for scores in self.objective.of_settings(self.space.method, entries):
            output = typed or (
                max("x", "u", key=scores.__getitem__) if "output" in SOLVER_KEYS[self.space.solver] else "x"
            )
            stages.append(scores[output])
            trial.report(scores[output], len(stages) - 1)
            if pruned := len(stages) < self.objective.stages and trial.should_prune():
                break
        return {
            "settings": [
                self.space.entry({**entry.solver.plain(), "output": output}, entry.degradation).plain()
                for entry in entries
            ],
            "psnr": stages[-1],
            "stages": stages,
            "pruned": pruned,
            "params": trial.params,
            "distributions": {name: distribution_to_json(kind) for name, kind in trial.distributions.items()},
            "seconds": time.perf_counter() - started,
        }


def _overrun(records: list[Record], minutes: float) -> bool:
    seconds = [record["seconds"] for record in records]
    return bool(records) and sum(seconds) + max(seconds) > 60 * minutes


def best_of(records: list[Record]) -> Record:
    return max((record for record in records if not record["pruned"]), key=lambda record: record["psnr"])


def settings_in(record: Record, trials: int) -> list[Tuned]:
    return [Tuned.check({**entry, "trials": trials}) for entry in record["settings"]]
