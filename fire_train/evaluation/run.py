"""`fire-train eval`: every method on every problem, image and seed, shared among the devices."""

import re
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import product
from pathlib import Path

from fire_train.config.evaluation import EvalConfig
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, find_cases, plans_for
from fire_train.evaluation.details import details
from fire_train.evaluation.metrics import Lpips, Protocol
from fire_train.evaluation.priors import PriorShelf
from fire_train.evaluation.scoring import Row, Scorer
from fire_train.evaluation.store import RowStore
from fire_train.evaluation.study import Study
from fire_train.images.files import read_image
from fire_train.reports.page import write_page
from fire_train.reports.tables import as_latex, as_markdown, as_text
from fire_train.runtime.cluster import Cluster, join_cluster
from fire_train.runtime.files import digest_of, replacing, write_text
from fire_train.runtime.out_folder import claim, set_aside, write_config
from fire_train.runtime.terminal import progress, say
from fire_train.solvers.methods import Plan

OUTPUTS = ("report.html", "results.csv", "table.md", "table.tex", "images")


def evaluate(config: EvalConfig) -> list[Row]:
    """Compute the rows that `config.out` does not have yet, and write the tables. Other ranks return nothing."""
    cluster, out = join_cluster(config), config.out
    if inside := [folder for folder in config.images if out.is_relative_to(folder)]:
        raise FireTrainError(
            f"out is inside {inside[0]}, so a later run would score the restored images. Choose another out=."
        )
    if any(folder.is_relative_to(out / "images") for folder in config.images):
        raise FireTrainError(f"images lies in {out / 'images'}, where this command writes. Choose another out=.")
    cases = find_cases(config.images, config.white_level)
    shelf = PriorShelf(config.bundles, cluster.device, config.precision)
    methods = [shelf.method(label, row, may_be_missing=label in config.methods) for label, row in config.rows().items()]
    plans = plans_for((method for method in methods if not method.missing), config.problem, cases)
    scorer = Scorer(
        Protocol(config.clamp, config.y_channel, config.border),
        cluster.device,
        Lpips(cluster.device) if config.lpips else None,
    )
    store = RowStore(out / "rows", scorer)
    keys: dict[tuple[str, str, str, int], str] = {
        (case.name, plan.problem.name, plan.label, seed): store.key(plan, case, seed)
        for plan, own in plans
        for seed in config.seed
        for case in own
    }

    with claim(out, "eval", OUTPUTS) if cluster.rank == 0 else nullcontext():
        gather = cluster.launch()
        _compute(list(_own_work(plans, config.seed, cluster)), scorer, store)
        gather(None)
        if cluster.rank:
            return []
        if not all(map(store.has, keys.values())):
            raise FireTrainError(
                f"Some ranks' rows are not in {out}. All nodes need the same images, weights and out folder."
            )
        rows = [
            Row(case.name, problem.name, method.label, seed, method.missing)
            if method.missing
            else store.get(keys[case.name, problem.name, method.label, seed])
            for method in methods
            for problem in config.problem
            for case in cases
            for seed in config.seed
        ]
        study = Study(
            cases,
            config.problem,
            methods,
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
        _publish(study, out)
        _export_pictures({identity: store.picture(key) for identity, key in keys.items()}, config)
    return rows


def _own_work(
    plans: list[tuple[Plan, list[Case]]], seeds: list[int], cluster: Cluster
) -> Iterator[tuple[Plan, int, list[Case]]]:
    """Deal the rows out in turn. Each goes to exactly one rank, whatever is finished already."""
    dealt = 0
    for (plan, cases), seed in product(plans, seeds):
        yield plan, seed, cases[(cluster.rank - dealt) % cluster.size :: cluster.size]
        dealt += len(cases)


def _compute(work: list[tuple[Plan, int, list[Case]]], scorer: Scorer, store: RowStore) -> None:
    total = sum(len(cases) for _, _, cases in work)
    left = [{c.name: c for c in cases if not store.has(store.key(plan, c, seed))} for plan, seed, cases in work]
    if done := total - sum(map(len, left)):
        say(f"{done:,} of {total:,} rows are finished already")
    with progress("Evaluating", total, done) as advance:
        for (plan, seed, _), cases in zip(work, left, strict=True):
            for row, picture in scorer.score(plan, list(cases.values()), seed):
                store.put(store.key(plan, cases[row.image], seed), row, picture)
                advance()


def _export_pictures(pictures: dict[tuple[str, str, str, int], Path], config: EvalConfig) -> None:
    folders: dict[str, str] = {}
    for label in config.rows():
        name = re.sub(r"[^\w+-]+", "_", label).strip("_")[:100] or "method"
        folders[label] = f"{name}.{len(folders)}" if name.lower() in map(str.lower, folders.values()) else name
    for (image, problem, label, seed), source in pictures.items():
        folder = config.out / "images" / folders[label] / problem / (f"seed-{seed}" if len(config.seed) > 1 else "")
        parts = [part for part in Path(image).parts if part not in ("/", "..")]
        target = folder.joinpath(*parts[:-1], parts[-1] if image.endswith(".png") else f"{parts[-1]}.png")
        if not target.exists():
            with replacing(target) as draft:
                shutil.copyfile(source, draft)


def _publish(study: Study, out: Path) -> None:
    tables = study.tables()
    study.write_results(out / "results.csv")
    write_text(out / "table.md", "\n".join(map(as_markdown, tables)))
    write_text(out / "table.tex", "\n".join(map(as_latex, tables, (out.name, f"{out.name}-differences"))))
    write_page(out / "report.html", f"Evaluation: {out.name}", "", [study.scores_section("Scores"), *details(study)])
    print("\n".join(map(as_text, tables)))
    say(f"Results: {out / 'results.csv'}\nReport: {out / 'report.html'}")
