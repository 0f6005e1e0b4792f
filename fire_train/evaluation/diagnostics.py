"""`fire-train diagnose`: the paper's four views of a prior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import mul
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fire_train.cells import cells_of
from fire_train.config.evaluation import DiagnoseConfig, MethodOptions
from fire_train.config.fields import as_list
from fire_train.config.operators import GaussianBlurOptions
from fire_train.config.schedules import mapped
from fire_train.degradations import Measured, build_degradation
from fire_train.errors import FireTrainError
from fire_train.evaluation.cases import Case, as_one_kind, find_cases, measure
from fire_train.evaluation.metrics import Protocol, psnr
from fire_train.evaluation.scoring import Scorer
from fire_train.images.files import central_crop
from fire_train.images.tensors import to_batch, to_picture
from fire_train.methods import Method, Plan
from fire_train.prior import Prior
from fire_train.reports.charts import heat_map, line_chart
from fire_train.reports.page import Gallery, Picture, Section, write_page
from fire_train.reports.tables import write_csv
from fire_train.rng import Rng
from fire_train.runtime.cluster import join_cluster
from fire_train.runtime.out_folder import claim, set_aside, write_config
from fire_train.runtime.terminal import say
from fire_train.weights.loading import PriorLoader

OUTPUTS = ("report.html", "diagnostics.csv")
BLURS = (0.0, 0.5, 1.0, 2.0, 4.0)
NOISES = (0.0, 0.025, 0.05, 0.1, 0.2)
GAMMAS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
STRENGTHS = 6


def diagnose(config: DiagnoseConfig) -> None:
    cluster = join_cluster(config)
    if cluster.size > 1:
        raise FireTrainError("diagnose runs in one process. Leave devices out.")
    cases = as_one_kind(find_cases(config.images, config.white_level))
    options, load = (
        MethodOptions.check({"prior": config.priors, "solver": config.solver[0]}),
        PriorLoader(cluster.device, config.precision),
    )
    method = Method("FiRe", options, [load(prior.name) for prior in config.priors])
    if None in method.priors:
        raise FireTrainError("The identity has nothing to diagnose. Give prior=BUNDLE.")
    labels = [prior.label for prior in config.priors]
    labels = labels if len(set(labels)) == len(labels) else [f"{n} {label}" for n, label in enumerate(labels)]
    trained = {label: prior for label, prior in zip(labels, method.priors, strict=True) if prior is not None}
    plans = [method.plan(cell, cases[0].gray) for problem in config.problem for cell in cells_of(problem)]
    with claim(config.out, "diagnose", OUTPUTS), torch.no_grad():
        views = _Views(cases, labels, Scorer(Protocol(), cluster.device, brief=True), config.seed)
        sections = []
        for section in views.sections(plans, trained, config.drift_iterations):
            sections.append(section)
            say(f"{section.title}: done")
        set_aside(config.out, OUTPUTS, "diagnosis")
        write_config(config.out, "diagnose", config.plain())
        write_csv(config.out / "diagnostics.csv", ["diagnostic", "problem", "series", "x", "y", "value"], views.numbers)
        summary = f"Means over {len(cases):,} images. {Protocol().describe()}"
        write_page(config.out / "report.html", f"Diagnosis: {' + '.join(labels)}", summary, sections)
    say(f"Report: {config.out / 'report.html'}")


@dataclass
class _Views:
    cases: Sequence[Case]
    labels: Sequence[str]
    scorer: Scorer
    seed: int
    numbers: list[list[Any]] = field(default_factory=list)

    def sections(self, plans: Sequence[Plan], trained: dict[str, Prior], iterations: int) -> Iterator[Section]:
        narrowed = {
            label: trained[label].narrowed(noise=prior.degradation.options.noise)
            if isinstance(prior.degradation, Measured)
            else prior.last_of_schedule()
            for label, prior in zip(self.labels, plans[0].priors, strict=True)
        }
        used = [f"D is as FiRe uses it on {plans[0].cell.title}, without conditioning, at its last iteration."]
        yield replace(self._drift(narrowed, iterations), notes=used)
        yield Section(
            "Distance to the fixed points (Appendix B)",
            used,
            charts=[self._distances(*item) for item in narrowed.items()],
        )
        yield Section("Gamma (Figure 4)", charts=[self._gammas(plan) for plan in plans])
        charts = [
            chart
            for plan in plans
            for n, prior in enumerate(trained.values())
            for chart in self._strengths(plan, n, prior)
        ]
        yield Section(
            "Strength of the degradation (Appendix E)", ["Each key in turn is fixed at one value."], charts=charts
        )

    def _drift(self, priors: dict[str, Prior], iterations: int) -> Section:
        operators = {f"{label}: R after D": [prior] for label, prior in priors.items()}
        for label, prior in priors.items():
            if prior.restorer.options.side_input != "mask" and prior.restorer.options.upscale == 1:
                operators[f"{label}: R alone"] = [prior.undegraded()]
        if len(priors) > 1:
            operators["mean of all: R after D"] = list(priors.values())
        lines, pictures = {}, [Picture(central_crop(self.cases[0].load(), 256), "start")]
        for name, members in operators.items():
            scores = np.zeros((len(self.cases), iterations))
            for number, case in enumerate(self.cases):
                x = truth = to_batch([case.load()], self.scorer.device)
                rng = Rng.of(self.seed, [case.digest], truth.device)
                for k in range(iterations):
                    x = torch.stack([prior(x, rng.split(k, n)) for n, prior in enumerate(members)]).mean(0)
                    scores[number, k] = psnr(x.clamp(0, 1), truth).item()
                if number == 0:
                    pictures.append(Picture(central_crop(to_picture(x[0]), 256), name, f"{scores[0, -1]:.2f} dB"))
            lines[name] = (list(range(1, iterations + 1)), scores.mean(0).tolist())
            self.numbers += [["drift", "", name, k, "", score] for k, score in zip(*lines[name], strict=True)]
        chart = line_chart("Iterating from a clean image", "iteration", "PSNR (dB)", lines)
        return Section(
            "Drift (Figure 1)",
            charts=[chart],
            galleries=[Gallery(f"{self.cases[0].name} after {iterations} iterations", pictures)],
        )

    def _distances(self, label: str, prior: Prior) -> str:
        def distance(blur: float, noise: float, case: Case) -> float:
            degradation = build_degradation(GaussianBlurOptions.check({"sigma": blur, "noise": noise}))
            _, measured, rng = measure([case], degradation, self.seed, self.scorer.device)
            return (measured.y - prior(measured.y, rng)).square().mean().sqrt().item()

        grid = {
            (blur, noise): fmean(distance(blur, noise, case) for case in self.cases)
            for blur in BLURS
            for noise in NOISES
        }
        self.numbers += [["distance", "", label, *at, value] for at, value in grid.items()]
        return heat_map(f"{label}: RMS of y - R(D(y))", "blur of y", "noise of y", grid, ".3f")

    def _psnr(self, plan: Plan, **changes: Any) -> float:
        return fmean(row.psnr for row, _ in self.scorer.score(replace(plan, **changes), self.cases, self.seed))

    def _gammas(self, plan: Plan) -> str:
        def score(changed: dict[int, float]) -> float:
            """A schedule keeps its shape, and the value is its highest."""
            settings = [
                own.changed(gamma=mapped(own.gamma, partial(mul, changed[n] / (max(as_list(own.gamma)) or 1))))
                if n in changed
                else own
                for n, own in enumerate(plan.settings)
            ]
            return self._psnr(plan, settings=settings)

        problem = plan.cell.title
        if len(plan.priors) == 2:
            grid = {(a, b): score({0: a, 1: b}) for a in GAMMAS for b in GAMMAS if a + b < 1.001}
            self.numbers += [["gamma", problem, " + ".join(self.labels), *at, value] for at, value in grid.items()]
            return heat_map(
                f"{problem}: PSNR (dB)", f"gamma of {self.labels[0]}", f"gamma of {self.labels[1]}", grid, ".1f"
            )
        lines = {label: (GAMMAS, [score({n: gamma}) for gamma in GAMMAS]) for n, label in enumerate(self.labels)}
        self.numbers += [
            ["gamma", problem, label, x, "", y] for label, line in lines.items() for x, y in zip(*line, strict=True)
        ]
        return line_chart(problem, "gamma", "PSNR (dB)", lines)

    def _strengths(self, plan: Plan, number: int, trained: Prior) -> Iterator[str]:
        """A sweep of each range in the degradation, over what was trained, or around the one value that was."""
        prior = plan.priors[number]
        used = prior.degradation.options
        kind = {"condition": True} if isinstance(prior.degradation, Measured) else {"name": used.name}
        for key, (low, high) in _ranges(trained.narrowed(**kind).degradation.options).items():
            values = np.linspace(low, high, STRENGTHS) if low < high else np.linspace(0, 2 * high, STRENGTHS)
            line: dict[float, float] = {}
            for value in dict.fromkeys(round(value, 0 if isinstance(high, int) else 4) for value in values.tolist()):
                try:
                    changed = prior.narrowed(**{key: value})
                except FireTrainError:  # twice the trained value is past the key's bounds
                    continue
                priors = [changed if other is prior else other for other in plan.priors]
                line[value] = self._psnr(plan, priors=priors, settings=_unscheduled(plan, number, key))
            series = f"{self.labels[number]}: {key}"
            self.numbers += [["strength", plan.cell.title, series, x, "", y] for x, y in line.items()]
            yield line_chart(
                f"{plan.cell.title}, {self.labels[number]}",
                key,
                "PSNR (dB)",
                {series: (list(line), list(line.values()))},
            )


def _unscheduled(plan: Plan, number: int, key: str) -> list[Any]:
    """The plan's settings without the part of one prior's schedule that would hide `key`."""
    own, ended = plan.settings[number], ("noise", "level") if key.endswith("noise") else ("strength",)
    schedule = {name: value for name, value in own.degradation.schedule if name not in ended}
    changed = own.changed(degradation={**own.degradation, "schedule": schedule})
    return [changed if each is own else each for each in plan.settings]


def _ranges(options: Any) -> dict[str, tuple[float, float]]:
    parts = [(f"of.{n}.", part) for n, part in enumerate(getattr(options, "of", []))]
    found = {
        prefix + key: value
        for prefix, part in [("", options), *parts]
        for key, value in part
        if isinstance(value, tuple)
    }
    return {key: bounds for key, bounds in found.items() if bounds[1] > 0}
