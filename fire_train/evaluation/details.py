"""What a report shows below its tables: crops side by side, convergence, and the settings used."""

from collections.abc import Sequence
from statistics import fmean

from fire_train.config.problems import ProblemOptions
from fire_train.degradations import build_degradation
from fire_train.evaluation.cases import Case, measure, plans_for
from fire_train.evaluation.study import Study
from fire_train.images.files import central_crop
from fire_train.images.tensors import to_picture
from fire_train.reports.charts import line_chart
from fire_train.reports.page import Gallery, Picture, Section
from fire_train.reports.tables import Table
from fire_train.solvers.methods import Method

SHOWN_IMAGES = 3
CROP = 128


def details(study: Study) -> list[Section]:
    ran = [method for method in study.methods if not method.missing]
    settings = [
        [plan.label, plan.problem.name + " in gray" * plan.gray, plan.describe()]
        for plan, _ in plans_for(ran, study.problems, study.cases)
    ]
    charts = [
        line_chart(p.name, "iteration", "PSNR (dB)", lines) for p in study.problems if (lines := _curves(study, p.name))
    ]
    galleries = [
        _gallery(study, case, problem, ran) for problem in study.problems for case in study.cases[:SHOWN_IMAGES]
    ]
    return [
        Section(
            "Side by side",
            [f"The central {CROP} pixels of the first images. Scores are of the whole image."],
            galleries=galleries,
        ),
        *([Section("Convergence", charts=charts)] if charts else []),
        Section(
            "Solver settings",
            tables=[Table([("", "method"), ("", "problem"), ("", "settings")], settings, numeric=False)],
        ),
    ]


def _curves(study: Study, problem: str) -> dict[str, tuple[list[float], list[float]]]:
    curves = {
        m.label: [fmean(at) for at in zip(*(row.curve for row in study.cells[m.label, problem]), strict=True)]
        for m in study.methods
    }
    return {label: (list(range(1, len(curve) + 1)), curve) for label, curve in curves.items() if len(curve) > 1}


def _gallery(study: Study, case: Case, problem: ProblemOptions, methods: Sequence[Method]) -> Gallery:
    truth, measured, _ = measure([case], build_degradation(problem.degradation()), study.seeds[0], study.scorer.device)
    rows = [next(row for row in study.cells[m.label, problem.name] if row.image == case.name) for m in methods]
    pictures = [
        Picture(to_picture(truth[0]), "truth"),
        Picture(
            to_picture(measured.as_image(truth)[0]),
            "degraded input",
            f"{rows[0].input_psnr:.2f} dB" if rows else "",
        ),
        *(
            Picture(study.picture(row), row.method, f"{row.psnr:.2f} dB" if row.status == "ok" else row.status)
            for row in rows
        ),
    ]
    return Gallery(
        f"{problem.name}: {case.name}",
        [picture._replace(pixels=central_crop(picture.pixels, CROP)) for picture in pictures],
    )
