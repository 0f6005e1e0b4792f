"""`fire-train eval`: every method on every problem, image and seed, shared among the devices."""

import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

from fire_train.cluster import Cluster, join_cluster
from fire_train.config.evaluation import EvalConfig
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, find_cases
from fire_train.evaluation.methods import Plan
from fire_train.evaluation.presentation import Study
from fire_train.evaluation.priors import PriorShelf
from fire_train.evaluation.scoring import Row, Scorer
from fire_train.evaluation.store import RowStore
from fire_train.files import replacing, write_text
from fire_train.images import read_image
from fire_train.metrics import Lpips, Protocol
from fire_train.out_folder import claim, set_aside, write_config
from fire_train.reports.page import write_page
from fire_train.reports.tables import as_latex, as_markdown, as_text
from fire_train.terminal import progress, say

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
    plans = [method.plan(problem) for method in methods if not method.missing for problem in config.problem]
    scorer = Scorer(
        Protocol(config.clamp, config.y_channel, config.border),
        cluster.device,
        Lpips(cluster.device) if config.lpips else None,
    )
    store = RowStore(out / "rows", scorer)
    for plan in plans:
        store.add_plan(plan)
    keys: dict[tuple[str, str, str, int], str] = {
        (case.name, plan.problem.name, plan.label, seed): store.key(plan.label, plan.problem.name, case, seed)
        for plan in plans
        for seed in config.seed
        for case in cases
    }

    with claim(out, "eval", OUTPUTS) if cluster.rank == 0 else nullcontext():
        wait_for_all = _launch(cluster)
        _compute(list(_own_work(plans, config.seed, cases, cluster)), scorer, store)
        wait_for_all()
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
        fingerprint = store.fingerprint([shown, *keys.values()])
        if not stamp.exists() or stamp.read_text() != fingerprint:
            set_aside(out, OUTPUTS, "results")
        write_config(out, "eval", config.plain())
        write_text(stamp, fingerprint)
        _publish(study, out)
        _export_pictures({identity: store.picture(key) for identity, key in keys.items()}, config)
    return rows


def _launch(cluster: Cluster) -> Callable[[], None]:
    """Start the other processes, if this one has to. Returns the barrier."""
    if cluster.size == 1:
        return lambda: None
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy

    with warnings.catch_warnings(action="ignore"):
        fabric = Fabric(**cluster.lightning_options(DDPStrategy))
        fabric.launch()
    return fabric.barrier


def _own_work(
    plans: list[Plan], seeds: list[int], cases: list[Case], cluster: Cluster
) -> Iterator[tuple[Plan, int, list[Case]]]:
    """Deal the rows out in turn. Each goes to exactly one rank, whatever is finished already."""
    for number, (plan, seed) in enumerate((plan, seed) for plan in plans for seed in seeds):
        yield plan, seed, cases[(cluster.rank - number * len(cases)) % cluster.size :: cluster.size]


def _compute(work: list[tuple[Plan, int, list[Case]]], scorer: Scorer, store: RowStore) -> None:
    total = sum(len(cases) for _, _, cases in work)
    keys = [
        {case.name: store.key(plan.label, plan.problem.name, case, seed) for case in cases}
        for plan, seed, cases in work
    ]
    left = [
        [case for case in cases if not store.has(own[case.name])] for (_, _, cases), own in zip(work, keys, strict=True)
    ]
    if done := total - sum(map(len, left)):
        say(f"{done:,} of {total:,} rows are finished already")
    with progress("Evaluating", total, done) as advance:
        for (plan, seed, _), cases, own in zip(work, left, keys, strict=True):
            for row, picture in scorer.score(plan, cases, seed):
                store.put(own[row.image], row, picture)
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
    write_text(out / "table.tex", "\n".join(map(as_latex, tables)))
    write_page(out / "report.html", f"Evaluation: {out.name}", "", [study.scores_section("Scores"), *study.details()])
    print("\n".join(map(as_text, tables)))
    say(f"Results: {out / 'results.csv'}\nReport: {out / 'report.html'}")
