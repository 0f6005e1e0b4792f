"""`fire-train tune`: a search for each problem and solver, whose winners go into the bundles."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from fire_train.config.evaluation import MethodOptions
from fire_train.config.manifest import is_bundle, read_manifest
from fire_train.config.solvers import Tuned
from fire_train.config.tuning import TuneConfig
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, find_cases
from fire_train.evaluation.priors import PriorShelf
from fire_train.images.hashes import added, listed
from fire_train.prior import Prior
from fire_train.problem import noise_in_rgb
from fire_train.reports.tables import Table, as_text, write_csv
from fire_train.runtime.cluster import join_cluster
from fire_train.runtime.files import digest_of
from fire_train.runtime.out_folder import claim, write_config
from fire_train.runtime.terminal import say
from fire_train.solvers.methods import Plan
from fire_train.tuning.objective import Objective, crops_of
from fire_train.tuning.search import Record, Search, best_of, settings_in
from fire_train.tuning.space import Space
from fire_train.weights.bundle import load_bundle, save_bundle

COLUMNS = ("problem", "solver", "input", "before", "tuned", "trials", "settings")


def tune(config: TuneConfig) -> list[Path]:
    """Returns the tuned bundles' paths. Each is written again whenever a search ends."""
    cluster = join_cluster(config)
    shelf = PriorShelf({}, cluster.device, config.precision)
    cases = find_cases(config.images, config.white_level)
    crops = crops_of(cases, config.crops, config.crop_size, config.seed)
    gray, label = crops[0].gray, " + ".join(prior.label for prior in config.prior)
    methods = [shelf.method(label, MethodOptions.check({"prior": config.prior, "solver": s})) for s in config.solver]
    work = [(method, method.plan(problem, gray)) for problem in config.problem for method in methods]
    folder, rows, notes = config.targets[0].with_suffix(".trials"), [], []
    with claim(folder, "tune", ()) if cluster.rank == 0 else nullcontext():
        priors = [prior for prior in methods[0].priors if prior]
        outputs = [_Output(*each, cases) for each in zip(config.targets, priors, config.prior_paths, strict=True)]
        if cluster.rank == 0:
            write_config(folder, "tune", config.plain())
        gather = cluster.launch()
        for method, plan in work:
            space = Space(method, plan.problem, min(noise_in_rgb(plan.problem.noise, gray), 1))
            objective = Objective(plan.problem, crops, config.seed, cluster.device)
            name = f"{plan.problem.name}-{plan.solver}-{_digest(space, objective, plan)}"
            records = Search(space, objective, folder / f"{name}.json", cluster, gather).run(
                config.most_trials, config.minutes
            )
            if cluster.rank == 0:
                _write_trials(folder / f"{name}.csv", records)
                best = best_of(records)
                untuned = deque(objective.of_method(method), maxlen=1)[0]
                before = untuned[plan.settings.get("output", "x")]
                found = settings_in(best if best["psnr"] > before else _as_record(space, plan), len(records))
                for output, entry in zip(outputs, found, strict=True):
                    output.add(entry)
                used = replace(method, priors=[output.prior for output in outputs]).plan(plan.problem, gray)
                if (after := max(before, best["psnr"])) < untuned["input"]:
                    notes.append(f"No settings let {plan.solver} beat its input on {plan.problem.name}.")
                scores = [f"{score:.2f}" for score in (untuned["input"], before, after)]
                rows.append([plan.problem.name, plan.solver, *scores, str(len(records)), used.describe()])
    if cluster.rank == 0:
        caption = f"Mean PSNR of {len(crops)} crops, over the problem and its neighbours in noise and blur."
        print(as_text(Table([("", name) for name in COLUMNS[:-1]], [row[:-1] for row in rows], caption, notes)))
        say("\n".join([*(f"{row[0]}: {row[-1]}" for row in rows), *(f"Bundle: {out}" for out in config.targets)]))
    return config.targets


class _Output:
    """A bundle to write. What an earlier command tuned into the same file stays, unless it is tuned again."""

    def __init__(self, path: Path, prior: Prior, source: Path, cases: Sequence[Case]) -> None:
        earlier = load_bundle(path) if is_bundle(path) else None
        if path.exists() and not (earlier and _identity(earlier) == _identity(prior)):
            raise FireTrainError(
                f"{path} exists, and is not this prior. Name a new file with out=, or delete that one."
            )
        earlier = earlier or prior
        seen = added(prior.provenance.tuned_on, [*listed(earlier.provenance.tuned_on), *(c.sketch for c in cases)])
        provenance = prior.provenance.model_copy(update={"tuned_on": seen})
        self.prior = Prior(prior.restorer, prior.degradation, prior.solvers, provenance, [*prior.tuned, *earlier.tuned])
        self.path, self.scores = path, read_manifest(source).scores if is_bundle(source) else {}

    def add(self, entry: Tuned) -> None:
        self.prior.tuned = list({each.purpose: each for each in (*self.prior.tuned, entry)}.values())
        save_bundle(self.prior, self.path, scores=self.scores)


def _identity(prior: Prior) -> list[object]:
    return [prior.restorer.digest, prior.degradation.options.plain()]


def _digest(space: Space, objective: Objective, plan: Plan) -> str:
    """Trials are reused only where they would score the same. The bundles' present settings play no part."""
    bare = [Prior(prior.restorer, prior.degradation) for prior in space.priors]
    options = space.method.options
    typed = [options.solver.plain(), [[prior.degradation, prior.condition] for prior in options.prior]]
    scored = [objective.seed, objective.device.type, [crop.digest for crop in objective.crops]]
    return digest_of([replace(plan, priors=bare, settings={}).digest, typed, scored])[:12]


def _as_record(space: Space, plan: Plan) -> Record:
    """The settings that the bundles came with, for when no trial beats them."""
    gammas = plan.settings.get("gammas", [1.0] * len(plan.priors))
    keys = {"iterations": plan.iterations, **plan.settings}
    entries = (
        space.entry({**keys, "gamma": [gamma]}, prior.degradation.options.as_keys())
        for gamma, prior in zip(gammas, plan.priors, strict=True)
    )
    return {"settings": [entry.plain() for entry in entries]}


def _write_trials(path: Path, records: Sequence[Record]) -> None:
    names = list(dict.fromkeys(name for record in records for name in record["params"]))
    rows = (
        [number, record["psnr"], len(record["stages"]), record["seconds"], *map(record["params"].get, names)]
        for number, record in enumerate(records)
    )
    write_csv(path, ["trial", "psnr", "stages", "seconds", *names], rows)
