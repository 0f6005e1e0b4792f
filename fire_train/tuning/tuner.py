"""One task from start to end, kept in a file so that it can go on after a kill."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fire_train.config.settings import Stored
from fire_train.errors import FireTrainError
from fire_train.runtime.files import digest_of, write_text
from fire_train.runtime.terminal import progress
from fire_train.tuning.descent import Descent
from fire_train.tuning.search import candidate, listed_starts
from fire_train.tuning.task import Settings, Task

SEARCH_SHARE = 0.3  # of the minutes, for a solver that has gradients too
SECONDS_BETWEEN_SAVES = 2.0


class Tuned(NamedTuple):
    """The scores are mean PSNRs of the task's crops."""

    entries: list[Stored]
    input: float
    before: float
    after: float
    trials: list[dict[str, Any]]


class Tuner:
    """Without a `path` nothing is kept. `margin` is the gain in dB that new settings must bring."""

    def __init__(self, task: Task, path: Path | None = None, given: Sequence[Settings] = (), margin: float = 0) -> None:
        self.task, self.path, self.given, self.margin, self.saved_at = task, path, given, margin, 0.0
        try:
            self.record = json.loads(path.read_bytes()) if path and path.exists() else {"trials": [], "descents": {}}
        except (OSError, ValueError) as error:
            raise FireTrainError(f"Cannot read the trials in {path}. Delete it to search again.") from error
        self.seconds = 60 * (task.budget.minutes or float("inf"))

    def run(self) -> Tuned:
        """The bundles' own settings stay unless something beats them."""
        task, own = self.task, self.task.plan().settings
        learns = bool(task.method.kind.learned) and task.budget.most_steps > 0
        title = f"Tuning {task.plan().solver} on {task.cells[0].name} ({task.method.label})"
        with progress(title, task.budget.trials + learns * task.budget.most_steps) as self.advance:
            trials = self._search(self.seconds * (SEARCH_SHARE if learns else 1))
            best = max(trials, key=lambda trial: trial["psnr"])
            results, steps = [(best["psnr"], start := self._settings(best))], 0
            if learns and any(task.free_values(start)):
                descent = self._descend(start, self.seconds - sum(trial["seconds"] for trial in trials))
                results, steps = [*results, (task.scores(descent.settings)[0], descent.settings)], descent.steps
        before = trials[0]["psnr"] if self._settings(trials[0]) == own else task.scores(own)[0]
        after, settings = max(results, key=lambda result: result[0])
        after, settings = (after, settings) if after > before and self._holds(settings, own) else (before, own)
        degraded = trials[0]["input"]
        return Tuned(task.entries(settings, len(trials), steps), degraded, before, after, trials)

    def _holds(self, settings: Settings, own: Settings) -> bool:
        """Whether the gain is also there on the larger crops."""
        new, old = (self.task.scores(each, self.task.checking_crops)[0] for each in (settings, own))
        return new > old + self.margin

    def _settings(self, trial: dict[str, Any]) -> Settings:
        return [self.task.method.kind.check(keys) for keys in trial["settings"]]

    def _search(self, seconds: float) -> list[dict[str, Any]]:
        """Earlier trials count towards both budgets. A trial that would overrun the time is not begun."""
        trials, starts = self.record["trials"], listed_starts(self.task, self.given)
        self.advance(min(len(trials), self.task.budget.trials))
        while len(trials) < self.task.budget.trials:
            if trials and sum(spent := [trial["seconds"] for trial in trials]) + max(spent) > seconds:
                break
            started, best = time.perf_counter(), max(trials, key=lambda trial: trial["psnr"], default=None)
            settings = candidate(self.task, len(trials), starts, best and self._settings(best))
            psnr, degraded = self.task.scores(settings)
            plain = [each.plain() for each in settings]
            trials.append(
                {"settings": plain, "psnr": psnr, "input": degraded, "seconds": time.perf_counter() - started}
            )
            self._save()
            self.advance(1, f"best {max(trial['psnr'] for trial in trials):.2f} dB")
        self._save(now=True)
        return trials[: self.task.budget.trials]

    def _descend(self, start: Settings, seconds: float) -> Descent:
        """Its rate falls over the whole budget, so another budget means another descent."""
        budget, most = self.task.budget, self.task.budget.most_steps
        key = digest_of([[each.plain() for each in start], most, budget.minutes])
        record = self.record["descents"].setdefault(key, {"state": None, "seconds": 0.0})
        descent = Descent(self.task, start, record["state"])
        self.advance(descent.steps)
        while (share := max(descent.steps / most, record["seconds"] / max(seconds, 1e-9))) < 1:
            started = time.perf_counter()
            descent.step(share)
            record |= {"state": descent.state(), "seconds": record["seconds"] + time.perf_counter() - started}
            self._save()
            expected = min(most, round(descent.steps * seconds / record["seconds"])) if budget.minutes else most
            self.advance(1, "by gradient", total=budget.trials + max(expected, descent.steps))
        self._save(now=True)
        return descent

    def _save(self, now: bool = False) -> None:
        if self.path and (now or time.monotonic() > self.saved_at + SECONDS_BETWEEN_SAVES):
            write_text(self.path, json.dumps(self.record))
            self.saved_at = time.monotonic()
