"""`fire-train tune`: a task for each problem, noise level and solver, whose results go into the bundles."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

from fire_train.cells import cells_of
from fire_train.config.evaluation import MethodOptions
from fire_train.config.manifest import bundle_in, is_bundle, read_manifest
from fire_train.config.settings import Stored, merged
from fire_train.config.tuning import TuneConfig
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, find_cases
from fire_train.images.hashes import added, listed
from fire_train.methods import Method
from fire_train.prior import Prior
from fire_train.reports.tables import Table, as_text, write_csv
from fire_train.runtime.cluster import join_cluster
from fire_train.runtime.out_folder import claim, write_config
from fire_train.runtime.terminal import say
from fire_train.tuning.task import Task
from fire_train.tuning.tuner import Tuner
from fire_train.weights.bundle import load_bundle, save_bundle
from fire_train.weights.loading import PriorLoader

COLUMNS = ("problem", "noise", "solver", "input", "before", "tuned", "trials", "steps")


def tune(config: TuneConfig) -> list[Path]:
    """Returns the tuned bundles' paths. The devices take the tasks in turn, and each round's results are written."""
    cluster = join_cluster(config)
    load, cases = PriorLoader(cluster.device, config.precision), find_cases(config.images, config.white_level)
    priors = [prior for each in config.priors if (prior := load(each.name))]
    label = " + ".join(prior.label for prior in config.priors)
    methods = [Method(label, MethodOptions.check({"prior": config.priors, "solver": s}), priors) for s in config.solver]
    levels = [list(cells) for p in config.problem for _, cells in groupby(cells_of(p), lambda cell: cell.noise)]
    tasks = [Task(method, cells, cases, config, cluster.device) for cells in levels for method in methods]
    names = [f"{task.cells[0].name}-{task.plan().solver}-{task.digest}".replace("/", "_") for task in tasks]
    folder, rows, notes, found = config.targets[0].with_suffix(".trials"), [], [], []
    with claim(folder, "tune", ()) if cluster.rank == 0 else nullcontext():
        outputs = [
            _Output(*each, cases) for each in zip(config.targets, priors, (p.name for p in config.priors), strict=True)
        ]
        if cluster.rank == 0:
            write_config(folder, "tune", config.plain())
        gather = cluster.launch()
        for first in range(0, len(tasks), cluster.size):
            own = first + cluster.rank
            results = gather(_tuned(tasks[own], folder, names[own]) if own < len(tasks) else None)
            for task, (plain, scores) in zip(tasks[first:], filter(None, results), strict=False):
                entries = [Stored.check(entry) for entry in plain]
                for output, entry in zip(outputs if cluster.rank == 0 else (), entries, strict=False):
                    output.add(entry)
                cell, plan = task.cells[0], task.plan([entry.solver for entry in entries])
                budget = [str(entries[0].trials), str(entries[0].steps)]
                rows.append([cell.name, f"{cell.noise:g}", plan.solver, *(f"{score:.2f}" for score in scores), *budget])
                found.append(f"{cell.name}, noise {cell.noise:g}: {plan.describe()}")
                if scores[2] < scores[0]:
                    notes.append(f"No settings let {plan.solver} beat its input on {cell.name}.")
    if cluster.rank == 0:
        caption = f"Mean PSNR of {len(tasks[0].crops)} crops."
        print(as_text(Table([("", name) for name in COLUMNS], rows, caption, notes)))
        say("\n".join([*found, *(f"Bundle: {out}" for out in config.targets)]))
    return config.targets


def _tuned(task: Task, folder: Path, name: str) -> tuple[list[dict[str, Any]], list[float]]:
    """As plain values, which can go to another process."""
    result = Tuner(task, folder / f"{name}.json").run()
    trials = (
        [
            number,
            trial["psnr"],
            trial["seconds"],
            task.plan([task.method.kind.check(k) for k in trial["settings"]]).describe(),
        ]
        for number, trial in enumerate(result.trials)
    )
    write_csv(folder / f"{name}.csv", ["trial", "psnr", "seconds", "settings"], trials)
    return [entry.plain() for entry in result.entries], [result.input, result.before, result.after]


class _Output:
    """A bundle to write. What an earlier command tuned into the same file stays, unless it is tuned again."""

    def __init__(self, path: Path, prior: Prior, source: str, cases: Sequence[Case]) -> None:
        earlier = load_bundle(path) if is_bundle(path) else None
        if path.exists() and not (earlier and _identity(earlier) == _identity(prior)):
            raise FireTrainError(
                f"{path} exists, and is not this prior. Name a new file with out=, or delete that one."
            )
        earlier = earlier or prior
        seen = added(prior.provenance.tuned_on, [*listed(earlier.provenance.tuned_on), *(c.sketch for c in cases)])
        provenance = prior.provenance.model_copy(update={"tuned_on": seen})
        self.prior = Prior(prior.restorer, prior.degradation, merged(prior.stored, earlier.stored), provenance)
        self.path, self.scores = path, read_manifest(file).scores if is_bundle(file := bundle_in(source)) else {}

    def add(self, entry: Stored) -> None:
        self.prior.stored = merged(self.prior.stored, [entry])
        save_bundle(self.prior, self.path, scores=self.scores)


def _identity(prior: Prior) -> list[object]:
    return [prior.restorer.digest, prior.degradation.options.plain()]
