"""`fire-train eval`: every method on every problem, image and seed, shared among the devices."""

import os
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product
from pathlib import Path

from fire_train.cells import cells_of
from fire_train.config.evaluation import EvalConfig, MethodOptions
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, find_cases, plans_for
from fire_train.evaluation.details import details
from fire_train.evaluation.metrics import Lpips, Protocol
from fire_train.evaluation.scoring import Identity, Row, Scorer, blank_row
from fire_train.evaluation.store import RowStore
from fire_train.evaluation.study import Study
from fire_train.images.files import read_image
from fire_train.methods import Method, Plan
from fire_train.reports.page import write_page
from fire_train.reports.tables import as_latex, as_markdown, as_text
from fire_train.runtime.cluster import Cluster, join_cluster
from fire_train.runtime.files import digest_of, replacing, safe_names, write_text
from fire_train.runtime.out_folder import claim, set_aside, write_config
from fire_train.runtime.terminal import progress, say
from fire_train.weights.loading import MissingWeights, PriorLoader

OUTPUTS = ("report.html", "results.csv", "table.md", "table.tex", "images", "figures")


def evaluate(config: EvalConfig) -> list[Row]:
    """Compute the rows that `config.out` does not have yet, and write the tables. Other ranks return nothing."""
    cluster, out = join_cluster(config), config.out
    if inside := [folder for folder in config.images if reaches(folder, out)]:
        raise FireTrainError(
            f"out is inside {inside[0]}, so a later run would score the restored images. Choose another out=."
        )
    if any(folder.resolve().is_relative_to((out / "images").resolve()) for folder in config.images):
        raise FireTrainError(f"images lies in {out / 'images'}, where this command writes. Choose another out=.")
    cells = [cell for problem in config.problem for cell in cells_of(problem)]
    cases = find_cases(config.images, config.white_level)
    load = PriorLoader(cluster.device, config.precision, config.bundles)
    methods = [_method(label, row, load, label in config.methods) for label, row in config.rows().items()]
    plans = plans_for((method for method in methods if not method.missing), cells, cases)
    scorer = Scorer(
        Protocol(config.clamp, config.y_channel, config.border, config.quantize),
        cluster.device,
        Lpips(cluster.device) if config.lpips else None,
    )
    store = RowStore(out / "rows", scorer)
    keys: dict[Identity, str] = {
        (case.name, plan.cell.identity, plan.label, seed): store.key(plan, case, seed)
        for plan, own in plans
        for seed in config.seed
        for case in own
    }

    with claim(out, "eval", OUTPUTS) if cluster.rank == 0 else nullcontext():
        gather = cluster.launch()
        _compute(list(_own_work(plans, config.seed, cluster)), scorer, store, keys)
        gather(None)
        if cluster.rank:
            return []
        if not all(map(store.has, keys.values())):
            raise FireTrainError(
                f"Some ranks' rows are not in {out}. All nodes need the same images, weights and out folder."
            )
        rows = [
            blank_row(identity, method.missing) if method.missing else store.get(keys[identity])
            for method in methods
            for cell, case, seed in product(cells, cases, config.seed)
            for identity in [(case.name, cell.identity, method.label, seed)]
        ]
        study = Study(
            cases,
            cells,
            methods,
            [plan for plan, _ in plans],
            rows,
            scorer,
            lambda row: read_image(store.picture(keys[row.identity])),
            config.baseline,
            config.paper_note,
        )
        stamp, shown = store.folder / "published", config.model_dump(mode="json", exclude={"devices"})
        fingerprint = digest_of([shown, *keys.values()])
        if not stamp.exists() or stamp.read_text() != fingerprint:
            set_aside(out, OUTPUTS, "results")
        write_config(out, "eval", config.plain())
        write_text(stamp, fingerprint)
        _publish(study, out, config.crop)
        _export_pictures({identity: store.picture(key) for identity, key in keys.items()}, config)
    return rows


def reaches(folder: Path, out: Path) -> bool:
    """Whether looking through `folder` would find what is written to `out`, also by way of a link."""
    real, top, seen = out.resolve(), folder.resolve(), set()
    for parent, folders, _ in os.walk(folder, followlinks=True):
        if (here := Path(parent).resolve()) in seen:
            folders.clear()
        elif real.is_relative_to(here) or (here.is_relative_to(real) and not here.is_relative_to(top)):
            return True
        seen.add(here)
    return False


def _method(label: str, options: MethodOptions, load: PriorLoader, may_be_missing: bool) -> Method:
    """A row of a recipe's table may lack its weights. A prior that was asked for by itself may not."""
    priors, lacking = [], []
    for prior in options.prior:
        new = prior.name not in load.loaded
        try:
            priors.append(load(prior.name))
        except MissingWeights as error:
            if not may_be_missing:
                raise
            if new:
                say(str(error))
            lacking.append(Path(prior.name).name)
    return (
        Method(label, options, [], f"no weights for {', '.join(lacking)}")
        if lacking
        else Method(label, options, priors)
    )


def _own_work(
    plans: list[tuple[Plan, list[Case]]], seeds: list[int], cluster: Cluster
) -> Iterator[tuple[Plan, int, list[Case]]]:
    """Deal the rows out in turn. Each goes to exactly one rank, whatever is finished already."""
    dealt = 0
    for (plan, cases), seed in product(plans, seeds):
        yield plan, seed, cases[(cluster.rank - dealt) % cluster.size :: cluster.size]
        dealt += len(cases)


def _compute(
    work: list[tuple[Plan, int, list[Case]]], scorer: Scorer, store: RowStore, keys: dict[Identity, str]
) -> None:
    total = sum(len(cases) for _, _, cases in work)
    left = [
        [case for case in cases if not store.has(keys[case.name, plan.cell.identity, plan.label, seed])]
        for plan, seed, cases in work
    ]
    if done := total - sum(map(len, left)):
        say(f"{done:,} of {total:,} rows are finished already")
    with progress("Evaluating", total, done) as advance:
        for (plan, seed, _), cases in zip(work, left, strict=True):
            for row, picture in scorer.score(plan, cases, seed):
                store.put(keys[row.identity], row, picture)
                advance()


def _export_pictures(pictures: dict[Identity, Path], config: EvalConfig) -> None:
    """A grid has a folder for each cell inside the problem's."""
    cells = list(dict.fromkeys(cell for _, cell, _, _ in pictures))
    methods, problems = safe_names(config.rows()), safe_names(cell[0] for cell in cells)
    grids = {
        cell: name
        for problem in problems
        if (own := [cell for cell in cells if cell[0] == problem])[1:]
        for cell, name in safe_names(own, lambda cell: f"{cell[1]} noise {cell[2]:g}").items()
    }
    for (image, cell, label, seed), source in pictures.items():
        folder = config.out / "images" / methods[label] / problems[cell[0]] / grids.get(cell, "")
        folder /= f"seed-{seed}" if len(config.seed) > 1 else ""
        parts = [part for part in Path(image).parts if part not in ("/", "..")]
        target = folder.joinpath(*parts[:-1], parts[-1] if image.endswith(".png") else f"{parts[-1]}.png")
        if not target.exists():
            with replacing(target) as draft:
                shutil.copyfile(source, draft)


def _publish(study: Study, out: Path, crop: list[int] | None) -> None:
    tables = study.tables()
    study.write_results(out / "results.csv")
    write_text(out / "table.md", "\n".join(map(as_markdown, tables.values())))
    write_text(out / "table.tex", "\n".join(map(as_latex, tables.values(), (out.name + suffix for suffix in tables))))
    write_page(
        out / "report.html",
        f"Evaluation: {out.name}",
        "",
        [study.scores_section("Scores"), *details(study, crop, out / "figures")],
    )
    print("\n".join(map(as_text, tables.values())))
    say(f"Results: {out / 'results.csv'}\nReport: {out / 'report.html'}")
