"""The end of a run: export the bundle, prove it in FiRe-HQS, and write the report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fire_train.config.layers import write_yaml
from fire_train.config.manifest import BUNDLE, is_bundle
from fire_train.config.training import TrainConfig
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, plans_for
from fire_train.evaluation.details import details
from fire_train.evaluation.metrics import Protocol
from fire_train.evaluation.scoring import Row, Scorer
from fire_train.evaluation.study import Study
from fire_train.images.files import NamedImage
from fire_train.prior import Prior
from fire_train.reports.page import Section, write_page
from fire_train.reports.tables import as_text
from fire_train.runtime.terminal import progress, say
from fire_train.solvers.methods import Method
from fire_train.training import folder
from fire_train.training.averaging import load_average
from fire_train.training.history import read_history
from fire_train.training.report import curves, samples
from fire_train.training.start import starting_prior
from fire_train.training.validation import SCORES
from fire_train.weights.bundle import load_bundle, read_tensors, save_bundle

BEFORE = "before fine-tuning"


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


def close_run(prior: Prior, config: TrainConfig, held_out: Sequence[NamedImage], device: torch.device) -> None:
    out, step = config.out, prior.provenance.kept_step or config.steps
    save_bundle(prior, out / BUNDLE)
    history = read_history(out / folder.HISTORY) if (out / folder.HISTORY).exists() else []
    sections = [curves(history)] if history else []
    kept = f" The weights of step {step:,} were the best as a prior, and are kept." * (step < config.steps)
    if held_out:
        prior = load_bundle(out / BUNDLE, device, config.precision)  # what is proved is the file itself
        study = _prove(prior, config, held_out[: config.validation.fire_images], device)
        study.write_results(out / folder.RESULTS)
        row = next((row for row in history if row["step"] == step), {})
        validation = {name.removeprefix("val_"): row[name] for name in SCORES if name in row}
        scores = {"validation": validation, **study.means("this prior")}
        finite = {
            group: {k: round(v, 4) for k, v in values.items() if math.isfinite(v)} for group, values in scores.items()
        }
        save_bundle(prior, out / BUNDLE, scores=finite)
        sections = [
            study.scores_section("Inside FiRe-HQS, on held-out images"),
            *sections,
            *samples(prior, held_out, device),
            *details(study),
        ]
        if validation:
            say(
                f"Held-out images: {validation['input_psnr']:.2f} dB degraded, {validation['psnr']:.2f} dB "
                f"restored.{kept}"
            )
        print(as_text(study.scores_table()))
    sections.append(Section("Configuration", code=write_yaml(config.shareable())))
    trained = f"trained for {config.steps:,} steps from {prior.provenance.starting_weights}"
    summary = f"Network: {config.network.title}, {trained}.{kept} Degradation: {config.degradation.describe()}."
    write_page(out / folder.REPORT, f"Prior: {out.name}", summary, sections)
    say(f"Bundle: {out / BUNDLE}\nReport: {out / folder.REPORT}")


def _before(prior: Prior, config: TrainConfig, device: torch.device) -> list[Method]:
    """The prior that was fine-tuned: a bundle as it was, or bare weights with the run's degradation and settings."""
    if config.init == "scratch":
        return []
    try:
        start = load_bundle(config.init) if is_bundle(Path(config.init)) else starting_prior(config, prior.degradation)
    except FireTrainError:
        return [replace(Method.fire(BEFORE, [None]), missing="the starting weights can no longer be read")]
    return [Method.fire(BEFORE, [start.requires_grad_(False).eval().place(device, config.precision)])]


def _prove(prior: Prior, config: TrainConfig, images: Sequence[NamedImage], device: torch.device) -> Study:
    cases = [Case.of(image) for image in images]
    problems = config.problems()
    before = _before(prior, config, device)
    methods = [Method.fire("identity", [None]), *before, Method.fire("this prior", [prior])]
    ran = [method for method in methods if not method.missing]
    scorer, pictures = Scorer(Protocol(), device), {}
    rows = [Row(c.name, p.name, m.label, 0, m.missing) for m in methods if m.missing for p in problems for c in cases]
    with progress("FiRe", len(ran) * len(problems) * len(cases)) as advance:
        for plan, own in plans_for(ran, problems, cases):
            for row, picture in scorer.score(plan, own, seed=0):
                rows.append(row)
                pictures[row.identity] = picture
                advance()
    baseline = ran[-2].label
    return Study(cases, problems, methods, rows, scorer, lambda row: pictures[row.identity], baseline)
