"""From rows to tables of means and differences, with the protocol that they follow."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np

from fire_train.cells import Cell
from fire_train.config.problems import ProblemOptions
from fire_train.errors import some
from fire_train.evaluation.cases import Case
from fire_train.evaluation.fairness import Seen, seen_by, seen_notes, tuning_notes
from fire_train.evaluation.grids import grid_table
from fire_train.evaluation.metrics import LPIPS_SMALLEST, paired_interval
from fire_train.evaluation.scoring import Row, Scorer
from fire_train.methods import Method, Plan
from fire_train.reports.page import Section
from fire_train.reports.tables import Best, Table, write_csv

INPUT = "degraded input"
IDENTITY = "identity: the data steps alone, with no prior."
DIGITS = {"psnr": 2, "ssim": 3, "lpips": 3}


def _figure(value: float, metric: str) -> str:
    return "n/a" if math.isnan(value) else f"{value:.{DIGITS[metric]}f}"


@dataclass(frozen=True)
class Study:
    cases: Sequence[Case]
    cells: Sequence[Cell]
    methods: Sequence[Method]
    plans: Sequence[Plan]
    rows: Sequence[Row]
    scorer: Scorer
    picture: Callable[[Row], np.ndarray]
    baseline: str | None = None
    paper_note: str | None = None

    @cached_property
    def problems(self) -> list[ProblemOptions]:
        return list({cell.name: cell.problem for cell in self.cells}.values())

    @cached_property
    def grouped(self) -> dict[tuple[str, str], list[Row]]:
        """The rows of each method and problem."""
        groups = defaultdict(list)
        for row in self.rows:
            groups[row.method, row.problem].append(row)
        return groups

    @property
    def metrics(self) -> list[str]:
        return ["psnr", "ssim", "lpips"] if self.scorer.lpips else ["psnr", "ssim"]

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(row.seed for row in self.rows))

    def mean(self, method: str, problem: str, metric: str) -> float:
        """NaN if any row is missing or diverged."""
        return fmean(getattr(row, metric) for row in self.grouped[method, problem])

    def means(self, method: str) -> dict[str, dict[str, float]]:
        return {
            p.name: {name: self.mean(method, p.name, name) for name in (*self.metrics, "input_psnr")}
            for p in self.problems
        }

    def write_results(self, path: Path) -> None:
        columns = ["image", "problem", "method", "seed", *self.metrics, "input_psnr", "seconds", "status"]
        added = ["kernel", "noise", "calls"]
        lines = (
            [
                *(getattr(row, name) for name in columns),
                " and ".join(self._uses(row.method, row.image)),
                *(getattr(row, name) for name in added),
            ]
            for row in self.rows
        )
        write_csv(path, [*columns, "seen", *added], lines)

    @cached_property
    def seen(self) -> dict[str, Seen]:
        return {method.label: seen_by(method, self.cases) for method in self.methods}

    def _uses(self, method: str, image: str) -> list[str]:
        return [use for use, names in self.seen.get(method, {}).items() if image in names]

    def _marked(self, method: str) -> str:
        return self.title(method) + " *" * bool(self.seen.get(method))

    def title(self, method: str) -> str:
        """Among other solvers, a row that is named after its prior alone is called FiRe too."""
        solvers = {each.label: each.options.solver.name or "fire" for each in self.methods}
        unnamed = solvers[method] == "fire" and "fire" not in method.lower() and len(set(solvers.values())) > 1
        return f"FiRe {method}" if unnamed else method

    def _solvers(self) -> list[str]:
        """What the labels leave unsaid, where solvers are compared."""
        kinds = {method.label: method.kind for method in self.methods}
        return [IDENTITY] * ("identity" in kinds) + [
            f"{label}: {kind.meaning}."
            for label, kind in kinds.items()
            if kind.meaning and len(set(kinds.values())) > 1 and "fire" not in self.title(label).lower()
        ]

    def tables(self) -> dict[str, Table]:
        """By the end of their labels in LaTeX."""
        tables, ran = {"": self.scores_table()}, [method.label for method in self.methods if not method.missing]
        for problem in self.problems:
            if ran and (cells := [cell for cell in self.cells if cell.name == problem.name])[1:]:
                rows = {label: self.grouped[label, problem.name] for label in ran}
                tables[f"-{problem.name}"] = grid_table(cells, rows, self._marked)
        others = {"-differences": self.differences_table(), "-cost": self.cost_table(ran)}
        return tables | {name: table for name, table in others.items() if table.rows}

    def cost_table(self, methods: Sequence[str]) -> Table:
        columns = [
            (p.name, name, digits) for p in self.problems for name, digits in (("calls", "g"), ("seconds", ".3g"))
        ]
        rows = [
            [self.title(label), *(format(self.mean(label, *key), digits) for *key, digits in columns)]
            for label in methods
        ]
        caption = (
            f"Calls of the network, and seconds of solving on the {self.scorer.device.type.upper()}, for one image."
        )
        return Table([("", "method"), *(column[:2] for column in columns)], rows, caption)

    def scores_table(self) -> Table:
        shown = [
            *self.metrics[:1],
            *(["paper"] if any(m.options.paper for m in self.methods) else []),
            *self.metrics[1:],
        ]
        columns = [(problem.name, metric) for problem in self.problems for metric in shown]
        rows = [
            [self._marked(method.label), *(self._cell(method, *column) for column in columns)]
            for method in self.methods
        ]
        if ran := [method.label for method in self.methods if not method.missing]:
            inputs = (
                _figure(self.mean(ran[0], problem, f"input_{metric}"), metric) if metric in ("psnr", "ssim") else ""
                for problem, metric in columns
            )
            rows.insert(0, [INPUT, *inputs])
        notes = [f"{method.label}: {method.missing}." for method in self.methods if method.missing]
        notes += [*self._solvers(), *seen_notes(self.seen), *tuning_notes(self.methods, self.plans, self.title)]
        if small := [
            case.name for case in self.cases if min(case.size) < (LPIPS_SMALLEST if self.scorer.lpips else 11)
        ]:
            notes.append(f"Too small for every score, which leaves its mean n/a: {some(small)}.")
        headings = [(problem, metric if metric == "paper" else metric.upper()) for problem, metric in columns]
        return Table([("", "method"), *headings], rows, self.protocol(), notes)

    def _cell(self, method: Method, problem: str, metric: str) -> str:
        if metric == "paper":
            return "".join(f"{score:.2f}" for name, score in method.options.paper.items() if name == problem)
        rows = self.grouped[method.label, problem]
        if failed := sum(row.status != "ok" for row in rows):
            return "" if metric != "psnr" else "missing" if method.missing else f"diverged {failed}/{len(rows)}"
        value = self.mean(method.label, problem, metric)
        rivals = [mean for other in self.methods if not math.isnan(mean := self.mean(other.label, problem, metric))]
        text = _figure(value, metric)
        return Best(text) if len(rivals) > 1 and value == (min if metric == "lpips" else max)(rivals) else text

    def differences_table(self) -> Table:
        ran = [method.label for method in self.methods if not method.missing]
        baseline = self.baseline or next(iter(ran), "")
        others = [label for label in ran if label != baseline and baseline in (*ran, INPUT)]
        rows = [
            [self._marked(label), *(self._difference(label, baseline, p.name) for p in self.problems)]
            for label in others
        ]
        pairs = "images, each averaged over its seeds and cells" if len(self.cases) > 1 else "seeds"
        interval = f", with the 95% t interval, paired over {pairs}" if len(self.cases) * len(self.seeds) > 1 else ""
        caption = f"PSNR minus that of {self.title(baseline) if baseline in ran else baseline}, in dB{interval}."
        return Table([("", "method"), *(("", problem.name) for problem in self.problems)], rows, caption)

    def _difference(self, method: str, baseline: str, problem: str) -> str:
        """Seeds and cells of one image are not independent evidence about other images, so they are averaged first."""
        base = {
            (row.image, row.cell, row.seed): row.input_psnr if baseline == INPUT else row.psnr
            for row in self.grouped[method if baseline == INPUT else baseline, problem]
        }
        pairs = defaultdict(list)
        for row in self.grouped[method, problem]:
            pairs[row.image if len(self.cases) > 1 else str(row.seed)].append(
                row.psnr - base[row.image, row.cell, row.seed]
            )
        mean, low, high = paired_interval([sum(values) / len(values) for values in pairs.values()])
        return (
            "n/a" if math.isnan(mean) else f"{mean:+.2f}" + ("" if math.isnan(low) else f" [{low:+.2f}, {high:+.2f}]")
        )

    def protocol(self) -> str:
        seeds = f"seed{'s' * (len(self.seeds) != 1)} {', '.join(map(str, self.seeds))}"
        count = f"{len(self.cases):,} image{'s' * (len(self.cases) != 1)}, {seeds}."
        problems = "; ".join(map(self._caption, self.problems))
        wraps = " Blurs wrap around the border." * any(hasattr(c.degradation.options, "boundary") for c in self.cells)
        precisions = {prior.restorer.precision for m in self.methods for prior in m.members}
        precisions |= {"fp32"} if "int8" in precisions else set()  # only some layers are rounded, and not always
        networks = f"Networks ran in {' and '.join(sorted(precisions))}." if precisions else ""
        lpips = "LPIPS is AlexNet's, on whole, clamped RGB images." if self.scorer.lpips else ""
        grays = {cell.in_planes(case.gray) for cell in self.cells for case in self.cases}
        mixed = "Gray images and problems are scored in one channel." * (len(grays) > 1)
        scoring = [self.scorer.protocol.describe(gray=all(grays)), mixed, lpips]
        return " ".join(filter(None, [count, *scoring, networks, f"Problems: {problems}.{wraps}", self.paper_note]))

    def _caption(self, problem: ProblemOptions) -> str:
        count = sum(cell.name == problem.name for cell in self.cells)
        photons = f" and {problem.photons:g} photons at white" if problem.photons else ""
        noise = f"with noise {' and '.join(f'{level:g}' for level in problem.noise)}{photons}"
        return f"{problem.name} is {problem.degradation().caption()}, {noise}" + f", as the mean of {count} cells" * (
            count > 1
        )

    def scores_section(self, title: str) -> Section:
        return Section(title, tables=list(self.tables().values()))
