"""The end of a run: export the bundle, prove it in FiRe-HQS, and write the report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from fire_train.config.layers import write_yaml
from fire_train.config.manifest import BUNDLE, bundle_in, is_bundle
from fire_train.config.training import TrainConfig
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, plans_for
from fire_train.evaluation.details import details
from fire_train.evaluation.metrics import Protocol
from fire_train.evaluation.scoring import Scorer, blank_row
from fire_train.evaluation.study import INPUT, Study
from fire_train.images.files import NamedImage
from fire_train.images.hashes import added
from fire_train.methods import Method
from fire_train.prior import Prior
from fire_train.reports.page import Section, write_page
from fire_train.reports.tables import as_text
from fire_train.runtime.terminal import progress, say
from fire_train.training import folder
from fire_train.training.averaging import load_average
from fire_train.training.card import write_card
from fire_train.training.closing_tune import budget_for, split, tune_in_place
from fire_train.training.history import read_history
from fire_train.training.report import curves, samples
from fire_train.training.start import starting_prior
from fire_train.training.validation import SCORES, first_cells
from fire_train.weights.bundle import load_bundle, read_tensors, save_bundle

BEFORE, AFTER = "before fine-tuning", "this prior"


def kept_prior(trained: Prior, config: TrainConfig) -> Prior:
    """What a finished run exports: its best weights, or their average, or the last."""
    best, checkpoint = config.out / folder.BEST, config.out / folder.CHECKPOINT
    if config.keep == "best" and best.exists():
        kept = load_bundle(best)
        kept.provenance = trained.provenance.model_copy(update={"kept_step": kept.provenance.kept_step})
        return kept
    if config.weight_average and checkpoint.exists():
        load_average(trained.restorer.network, read_tensors(checkpoint, optimizer=True))
    return trained


def close_run(
    prior: Prior, config: TrainConfig, held_out: Sequence[NamedImage], sketches: Sequence[bytes], device: torch.device
) -> None:
    """`sketches` are the perceptual hashes of the whole held-out images."""
    out, step = config.out, prior.provenance.kept_step or config.steps
    save_bundle(prior, out / BUNDLE)
    history = read_history(out / folder.HISTORY) if (out / folder.HISTORY).exists() else []
    table = None
    sections = [curves(history, config.trains_one_pass)] if history else []
    kept = f" The weights of step {step:,} were the best as a prior, and are kept." * (step < config.steps)
    if held_out:
        prior = load_bundle(out / BUNDLE, device, config.precision)  # what is proved is the file itself
        study = _tune_and_prove(prior, config, held_out, device)
        study.write_results(out / folder.RESULTS)
        row = next((row for row in history if row["step"] == step), {})
        validation = {name.removeprefix("val_"): row[name] for name in SCORES if name in row}
        scores = {"validation": validation, **study.means(AFTER)}
        finite = {
            group: {k: round(v, 4) for k, v in values.items() if math.isfinite(v)} for group, values in scores.items()
        }
        if config.validation.tuning:
            used = sketches[len(study.cases) if held_out[1:] else 0 :]
            prior.provenance = prior.provenance.model_copy(update={"tuned_on": added(prior.provenance.tuned_on, used)})
        save_bundle(prior, out / BUNDLE, scores=finite)
        sections = [
            study.scores_section("Inside FiRe-HQS, on held-out images"),
            *sections,
            *(samples(prior, held_out, device) if config.trains_one_pass else []),
            *details(study),
        ]
        if validation and config.trains_one_pass:
            say(
                f"Held-out images: {validation['input_psnr']:.2f} dB degraded, {validation['psnr']:.2f} dB "
                f"restored.{kept}"
            )
        print(as_text(table := study.scores_table()))
    sections.append(Section("Configuration", code=write_yaml(config.shareable())))
    trained = f"trained for {config.steps:,} steps from {prior.provenance.starting_weights}"
    summary = f"Network: {config.network.title}, {trained}.{kept} Degradation: {config.degradation.describe()}."
    write_card(out / folder.CARD, prior, config, table)
    write_page(out / folder.REPORT, f"Prior: {out.name}", summary, sections)
    say(f"Bundle: {out / BUNDLE}\nReport: {out / folder.REPORT}")


def _before(prior: Prior, config: TrainConfig, device: torch.device) -> list[Method]:
    """The prior that was fine-tuned: a bundle as it was, or bare weights with the run's degradation and settings."""
    if config.init == "scratch":
        return []
    try:
        start = (
            load_bundle(config.init) if is_bundle(bundle_in(config.init)) else starting_prior(config, prior.degradation)
        )
    except FireTrainError:
        return [replace(Method.fire(BEFORE, [None]), missing="the starting weights can no longer be read")]
    return [Method.fire(BEFORE, [start.requires_grad_(False).eval().place(device, config.precision)])]


def _tune_and_prove(prior: Prior, config: TrainConfig, held_out: Sequence[NamedImage], device: torch.device) -> Study:
    """Both priors get the same tuning, and are then scored on images that it did not use."""
    cells, before = first_cells(config.problems()), _before(prior, config, device)
    starts, reported = (
        [start for method in before for start in method.members],
        held_out[: config.validation.fire_images],
    )
    if config.validation.tuning:
        tuned_on, reported = split(held_out, config.validation.fire_images)
        budget = budget_for(config, len(cells) * (1 + len(starts)))
        for start in starts:
            tune_in_place(BEFORE, start, None, cells, tuned_on, budget, device)
        tune_in_place(AFTER, prior, next(iter(starts), None), cells, tuned_on, budget, device)
    cases = [Case.of(image) for image in reported]
    methods = [*before, Method.fire(AFTER, [prior]), Method.fire("identity", [None])]
    ran = [method for method in methods if not method.missing]
    scorer, pictures, plans = Scorer(Protocol(), device), {}, plans_for(ran, cells, cases)
    rows = [
        blank_row((case.name, cell.identity, method.label, 0), method.missing)
        for method, cell, case in product(methods, cells, cases)
        if method.missing
    ]
    with progress("FiRe", len(ran) * len(cells) * len(cases)) as advance:
        for plan, own in plans:
            for row, picture in scorer.score(plan, own, seed=0):
                rows.append(row)
                pictures[row.identity] = picture
                advance()
    used = [plan for plan, _ in plans]
    return Study(
        cases, cells, methods, used, rows, scorer, lambda row: pictures[row.identity], BEFORE if starts else INPUT
    )
