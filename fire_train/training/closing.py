"""The end of a run: export the bundle, prove it in FiRe-HQS, and write the report."""

import math
from collections.abc import Sequence

import torch

from fire_train.bundle import load_bundle, save_bundle
from fire_train.config.evaluation import MethodOptions
from fire_train.config.layers import write_yaml
from fire_train.config.problems import FOUR_PROBLEMS, ProblemOptions
from fire_train.config.training import TrainConfig
from fire_train.evaluation.cases import Case
from fire_train.evaluation.methods import Method
from fire_train.evaluation.presentation import Study
from fire_train.evaluation.scoring import Scorer
from fire_train.images import NamedImage
from fire_train.metrics import Protocol, psnr
from fire_train.pictures import to_picture
from fire_train.prior import Prior
from fire_train.reports.charts import line_chart
from fire_train.reports.page import Gallery, Picture, Section, write_page
from fire_train.reports.tables import as_text
from fire_train.terminal import progress, say
from fire_train.training import folder
from fire_train.training.history import read_history
from fire_train.training.validation import SCORES, before_and_after

SHOWN_IMAGES, SHOWN_DRAWS = 4, 3
CURVE_POINTS = 400


def close_run(prior: Prior, config: TrainConfig, held_out: Sequence[NamedImage], device: torch.device) -> None:
    out = config.out
    save_bundle(prior, out / folder.BUNDLE)
    history = read_history(out / folder.HISTORY) if (out / folder.HISTORY).exists() else []
    sections = [_curves(history)] if history else []
    if held_out:
        prior = load_bundle(out / folder.BUNDLE, device, config.precision)  # what is proved is the file itself
        study = _prove(prior, held_out[: config.validation.fire_images], device)
        study.write_results(out / folder.RESULTS)
        validation = {
            name.removeprefix("val_"): history[-1][name] for name in SCORES if history and name in history[-1]
        }
        scores = {"validation": validation, **study.means("this prior")}
        finite = {
            group: {k: round(v, 4) for k, v in values.items() if math.isfinite(v)} for group, values in scores.items()
        }
        save_bundle(prior, out / folder.BUNDLE, scores=finite)
        sections = [
            study.scores_section("Inside FiRe-HQS, on held-out images"),
            *sections,
            *_samples(prior, held_out, device),
            *study.details(),
        ]
        if validation:
            say(f"Held-out images: {validation['input_psnr']:.2f} dB degraded, {validation['psnr']:.2f} dB restored")
        print(as_text(study.scores_table()))
    sections.append(Section("Configuration", code=write_yaml(config.shareable())))
    trained = f"trained for {config.steps:,} steps from {prior.provenance.starting_weights}"
    summary = f"Network: {config.network.title}, {trained}. Degradation: {config.degradation.describe()}."
    write_page(out / folder.REPORT, f"Prior: {out.name}", summary, sections)
    say(f"Bundle: {out / folder.BUNDLE}\nReport: {out / folder.REPORT}")


def _prove(prior: Prior, images: Sequence[NamedImage], device: torch.device) -> Study:
    cases = [Case.of(image) for image in images]
    problems = [ProblemOptions.check(name) for name in FOUR_PROBLEMS]
    methods = [
        Method("identity", MethodOptions.check({"prior": "identity"}), [None]),
        Method("this prior", MethodOptions.check({"prior": "bundle"}), [prior]),
    ]
    scorer, rows, pictures = Scorer(Protocol(), device), [], {}
    with progress("FiRe", len(methods) * len(problems) * len(cases)) as advance:
        for plan in (method.plan(problem) for method in methods for problem in problems):
            for row, picture in scorer.score(plan, cases, seed=0):
                rows.append(row)
                pictures[row.identity] = picture
                advance()
    return Study(cases, problems, methods, rows, scorer, lambda row: pictures[row.identity])


def _curves(history: list[dict[str, float]]) -> Section:
    size = -(-len(history) // CURVE_POINTS)
    groups = [history[start : start + size] for start in range(0, len(history), size)]

    def smoothed(name: str) -> tuple[list[float], list[float]]:
        finite = [[row[name] for row in group if math.isfinite(row[name])] for group in groups]
        return [group[-1]["step"] for group in groups], [
            sum(values) / len(values) if values else math.nan for values in finite
        ]

    charts = [line_chart("Training loss", "step", "L1", {"loss": smoothed("loss")})]
    if scored := [row for row in history if "val_psnr" in row]:
        steps = [row["step"] for row in scored]
        lines = {
            label: (steps, [row[name] for row in scored])
            for label, name in (("restored", "val_psnr"), ("degraded", "val_input_psnr"))
        }
        charts.append(line_chart("Held-out images", "step", "PSNR (dB)", lines))
    charts.append(
        line_chart("Throughput", "step", "images per second", {"rate": smoothed("images_per_second")}, from_zero=True)
    )
    skipped = int(history[-1]["skipped"])
    return Section(
        "Training", notes=[f"{skipped:,} steps were not finite, and were skipped."] if skipped else [], charts=charts
    )


def _samples(prior: Prior, images: Sequence[NamedImage], device: torch.device) -> list[Section]:
    def shown(label: str, image: torch.Tensor, truth: torch.Tensor) -> Picture:
        return Picture(to_picture(image[0]), label, f"{psnr(image, truth).item():.2f} dB")

    draws = [before_and_after(prior, images[0], 0, draw, device) for draw in range(SHOWN_DRAWS)]
    sampled = Gallery(
        images[0].name,
        [
            Picture(to_picture(draws[0][0][0]), "truth"),
            *(shown(f"draw {n}", y, x) for n, (x, y, _) in enumerate(draws, 1)),
        ],
    )
    galleries = []
    for number, image in enumerate(images[:SHOWN_IMAGES]):
        truth, degraded, restored = before_and_after(prior, image, number, 0, device) if number else draws[0]
        galleries.append(
            Gallery(
                image.name,
                [
                    Picture(to_picture(truth[0]), "truth"),
                    shown("degraded", degraded, truth),
                    shown("restored", restored, truth),
                ],
            )
        )
    return [
        Section("Sample degradations", galleries=[sampled]),
        Section("Before and after the network", galleries=galleries),
    ]
