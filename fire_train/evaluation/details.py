"""What a report shows below its tables: crops side by side, convergence, and the settings used."""

from collections.abc import Sequence
from statistics import fmean

from fire_train.cells import Cell
from fire_train.evaluation.cases import Case, measure
from fire_train.evaluation.scoring import comparable
from fire_train.evaluation.study import Study
from fire_train.images.files import central_crop
from fire_train.images.tensors import to_picture
from fire_train.methods import Method
from fire_train.networks.planes import to_visible
from fire_train.reports.charts import line_chart
from fire_train.reports.page import Gallery, Picture, Section
from fire_train.reports.tables import Table

SHOWN_IMAGES = 3
CROP = 128


def details(study: Study) -> list[Section]:
    ran = [method for method in study.methods if not method.missing]
    plans = {(plan.label, plan.cell.name, plan.cell.noise, plan.gray): plan for plan in study.plans}
    settings = [
        [label, problem + f", noise {noise:g}" * bool(plan.cell.problem.noise[1:]) + " in gray" * gray, plan.describe()]
        for (label, problem, noise, gray), plan in plans.items()
    ]
    charts = [
        line_chart(p.name, "iteration", "PSNR (dB)", lines) for p in study.problems if (lines := _curves(study, p.name))
    ]
    firsts = [next(cell for cell in study.cells if cell.name == problem.name) for problem in study.problems]
    galleries = [_gallery(study, case, cell, ran) for cell in firsts for case in study.cases[:SHOWN_IMAGES]]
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
        m.label: [fmean(at) for at in zip(*(row.curve for row in study.grouped[m.label, problem]), strict=False)]
        for m in study.methods
    }
    return {label: (list(range(1, len(curve) + 1)), curve) for label, curve in curves.items() if len(curve) > 1}


def _gallery(study: Study, case: Case, cell: Cell, methods: Sequence[Method]) -> Gallery:
    clean, measured, _ = measure([case], cell.degradation, study.seeds[0], study.scorer.device)
    truth = to_visible(clean)
    rows = [next(row for row in study.grouped[m.label, cell.name] if row.image == case.name) for m in methods]
    pictures = [
        Picture(to_picture(truth[0]), "truth"),
        Picture(
            to_picture(comparable(measured.as_image(clean), truth)[0]),
            "degraded input",
            f"{rows[0].input_psnr:.2f} dB" if rows else "",
        ),
        *(
            Picture(study.picture(row), row.method, f"{row.psnr:.2f} dB" if row.status == "ok" else row.status)
            for row in rows
        ),
    ]
    return Gallery(
        f"{cell.title}: {case.name}",
        [picture._replace(pixels=central_crop(picture.pixels, CROP)) for picture in pictures],
    )
