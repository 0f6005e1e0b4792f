"""What a report shows below its tables: crops side by side, convergence, and the settings used."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from fire_train.cells import Cell
from fire_train.config.learned import SCHEDULE, learned_values
from fire_train.degradations.blurs import Blur
from fire_train.evaluation.cases import Case, measure
from fire_train.evaluation.scoring import comparable
from fire_train.evaluation.study import Study
from fire_train.images.tensors import to_picture
from fire_train.methods import Method, Plan
from fire_train.networks.planes import to_visible
from fire_train.reports.charts import line_chart
from fire_train.reports.crops import side_by_side, where_they_differ
from fire_train.reports.page import Gallery, Picture, Section
from fire_train.reports.tables import Table, write_csv
from fire_train.rng import Rng
from fire_train.runtime.files import safe_names

SHOWN_IMAGES = 3
UNEVEN_CURVES = "A learned schedule aims at its last iteration alone, so its curve may rise and fall on the way there."

Curves = dict[str, tuple[list[float], list[float]]]


def details(study: Study, crop: Sequence[int] | None = None, figures: Path | None = None) -> list[Section]:
    """`figures` is a folder for the convergence charts as PDF, with their numbers."""
    ran = [method for method in study.methods if not method.missing]
    plans = {(plan.label, plan.cell.name, plan.cell.noise, plan.gray): plan for plan in study.plans}
    settings = [[plan.label, _problem_of(plan), plan.describe()] for plan in plans.values()]
    firsts = [next(cell for cell in study.cells if cell.name == problem.name) for problem in study.problems]
    galleries = [_gallery(study, case, cell, ran, crop) for cell in firsts for case in study.cases[:SHOWN_IMAGES]]
    chosen = "the square that was asked for" if crop else "the square in which the methods differ most"
    schedules = [
        chart for method in ran for chart in _schedules([p for p in plans.values() if p.label == method.label])
    ]
    sections = [
        Section(
            "Side by side",
            [f"Of each of the first images, {chosen}. Scores are of the whole image."],
            galleries=galleries,
        ),
        Section("Convergence", [UNEVEN_CURVES] * bool(schedules), charts=_convergence(study, figures)),
        Section("Schedules", charts=schedules),
        Section(
            "Solver settings",
            tables=[Table([("", "method"), ("", "problem"), ("", "settings")], settings, numeric=False)],
        ),
    ]
    return [section for section in sections if section.galleries or section.charts or section.tables]


def _problem_of(plan: Plan) -> str:
    return plan.cell.name + f", noise {plan.cell.noise:g}" * bool(plan.cell.problem.noise[1:]) + " in gray" * plan.gray


def _convergence(study: Study, figures: Path | None) -> list[str]:
    curves = {problem.name: lines for problem in study.problems if (lines := _curves(study, problem.name))}
    if figures and curves:
        points = (
            [p, m, *point]
            for p, lines in curves.items()
            for m, line in lines.items()
            for point in zip(*line, strict=True)
        )
        write_csv(figures / "convergence.csv", ["problem", "method", "iteration", "psnr"], points)
    return [
        line_chart(
            problem, "iteration", "PSNR (dB)", curves[problem], pdf=figures and figures / f"convergence-{name}.pdf"
        )
        for problem, name in safe_names(curves).items()
    ]


def _curves(study: Study, problem: str) -> Curves:
    """A solve that ends before the others of its method stays at its last value."""
    lines: Curves = {}
    for method in study.methods:
        curves = [row.curve for row in study.grouped[method.label, problem] if row.curve]
        if (length := max(map(len, curves), default=0)) > 1:
            means = [fmean(curve[min(k, len(curve) - 1)] for curve in curves) for k in range(length)]
            lines[study.title(method.label)] = (list(range(1, length + 1)), means)
    return lines


def _schedules(plans: Sequence[Plan]) -> Iterator[str]:
    """One chart for each key that changes from iteration to iteration. An iteration with gamma 0 calls no network."""
    charts: dict[str, Curves] = {}
    for plan in plans:
        for number, own in enumerate(plan.settings):
            values = learned_values(own)
            gammas = values.get("gamma", [1] * plan.iterations)
            for key, schedule in values.items():
                used = [k for k in range(len(schedule)) if schedule[k] and (key == "lam" or gammas[k])]
                if len(set(schedule)) > 1 and (not number or key == "gamma" or key.startswith(SCHEDULE)):
                    label = _problem_of(plan) + f", prior {number}" * bool(plan.settings[1:])
                    charts.setdefault(key, {})[label] = ([k + 1 for k in used], [schedule[k] for k in used])
    for key, lines in charts.items():
        title = plans[0].label + (f" on {next(iter(lines))}" if len(lines) == 1 else "")
        yield line_chart(title, "iteration", key.removeprefix(SCHEDULE), lines, log=key != "gamma")


def _gallery(study: Study, case: Case, cell: Cell, methods: Sequence[Method], crop: Sequence[int] | None) -> Gallery:
    clean, measured, _ = measure([case], cell.degradation, study.seeds[0], study.scorer.device)
    truth = to_visible(clean)
    rows = [next(row for row in study.grouped[m.label, cell.name] if row.image == case.name) for m in methods]
    degraded = to_picture(comparable(measured.as_image(clean), truth)[0])
    results = [
        Picture(
            study.picture(row)[..., : truth.shape[1]],
            study.title(row.method),
            f"{row.psnr:.2f} dB" if row.status == "ok" else row.status,
        )
        for row in rows
    ]
    pictures = [
        Picture(to_picture(truth[0]), "truth"),
        Picture(degraded, "degraded input", f"{rows[0].input_psnr:.2f} dB" if rows else ""),
        *results,
    ]
    compared = results if results[1:] else pictures[1:]
    gallery = side_by_side(
        f"{cell.title}: {case.name}", pictures, crop or where_they_differ([each.pixels for each in compared])
    )
    if not isinstance(cell.degradation, Blur):
        return gallery
    kernel = cell.degradation.normalised_kernels(Rng.of(study.seeds[0], [case.digest]).split("measurement"))[:1]
    shown = Picture(to_picture(kernel / kernel.max()), f"kernel, {kernel.shape[2]}x{kernel.shape[1]} pixels")
    return gallery._replace(pictures=[*gallery.pictures, shown])
