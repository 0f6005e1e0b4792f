"""The table of a problem with several kernels or noise levels: each cell's PSNR, and their means."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from fire_train.cells import Cell
from fire_train.evaluation.scoring import Row
from fire_train.reports.tables import Best, Table


def grid_table(cells: Sequence[Cell], rows: Mapping[str, Sequence[Row]], mark: Callable[[str], str]) -> Table:
    """`rows` holds each method's. Kernels go across and noise levels down, or across if there is one kernel."""
    kernels, noises = (list(dict.fromkeys(cell.identity[n] for cell in cells)) for n in (1, 2))
    across = "kernel" if kernels[1:] else "noise"
    columns: list[object] = [*(kernels if kernels[1:] else noises), None]
    blocks = [*noises, None] if kernels[1:] and noises[1:] else [None]

    def means(own: Sequence[Row], noise: object, score: str) -> list[float]:
        block = [row for row in own if noise in (None, row.noise)]
        return [fmean(getattr(r, score) for r in block if column in (None, getattr(r, across))) for column in columns]

    lines = []
    for noise in blocks:
        heading = "" if len(blocks) == 1 else "all levels: " if noise is None else f"noise {noise:g}: "
        scores = {method: means(own, noise, "psnr") for method, own in rows.items()}
        best = [
            max((v for v in column if not math.isnan(v)), default=0) for column in zip(*scores.values(), strict=True)
        ]
        inputs = means(next(iter(rows.values())), noise, "input_psnr")
        lines.append([f"{heading}degraded input", *(f"{value:.2f}" for value in inputs)])
        for method, values in scores.items():
            figures = ("diverged" if math.isnan(value) else f"{value:.2f}" for value in values)
            marked = (
                Best(text) if v == top and len(rows) > 1 else text
                for text, v, top in zip(figures, values, best, strict=True)
            )
            lines.append([heading + mark(method), *marked])
    names = ["mean" if column is None else f"{column:g}" if across == "noise" else str(column) for column in columns]
    level = f", at noise {noises[0]:g}" * (len(noises) == 1)
    caption = f"PSNR in dB on {cells[0].name}, for each {'kernel' if kernels[1:] else 'noise level'}{level}."
    return Table([("", "method"), *((across * (name != "mean"), name) for name in names)], lines, caption)
