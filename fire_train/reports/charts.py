"""Charts, as SVG in a data URL, and for a paper as PDF."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fire_train.runtime.files import replacing

STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
DASHES = ("-", "--", ":")  # for when the ten colours run out


@contextmanager
def _axes(
    title: str, x_label: str, y_label: str, svg: io.BytesIO, extra_height: float = 0, pdf: Path | None = None
) -> Iterator[Any]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # the browser has the missing glyphs
        figure = Figure((4.2, 2.9 + extra_height), layout="constrained")
        yield figure.add_subplot(title=_printable(title), xlabel=_printable(x_label), ylabel=_printable(y_label))
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        if pdf:
            content = io.BytesIO()  # matplotlib hides a full disk behind errors of its own
            figure.savefig(content, format="pdf", metadata=dict.fromkeys(["Creator", "CreationDate", "Producer"]))
            with replacing(pdf) as draft:
                draft.write_bytes(content.getvalue())


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def _url(svg: io.BytesIO) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def line_chart(
    title: str,
    x_label: str,
    y_label: str,
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    from_zero: bool = False,
    log: bool = False,
    pdf: Path | None = None,
) -> str:
    with _axes(title, x_label, y_label, svg := io.BytesIO(), 0.17 * len(lines) * (len(lines) > 1), pdf) as axes:
        drawn = [
            axes.plot(x, y, DASHES[n // 10 % 3], marker="." if len(x) <= 12 else "")[0]
            for n, (x, y) in enumerate(lines.values())
        ]
        axes.grid(alpha=0.25)
        axes.locator_params("x", integer=all(isinstance(at, int) for x, _ in lines.values() for at in x), nbins=6)
        if log:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
            axes.yaxis.set_minor_formatter("{x:g}")
        if from_zero:
            axes.set_ylim(bottom=0)
        if len(lines) > 1:
            axes.figure.legend(
                drawn, [f" {_printable(label)}" for label in lines], loc="outside lower left", frameon=False
            )
    return _url(svg)


def heat_map(title: str, x_label: str, y_label: str, grid: Mapping[tuple[float, float], float], digits: str) -> str:
    xs, ys = (sorted(set(axis)) for axis in zip(*grid, strict=True))
    with _axes(title, x_label, y_label, svg := io.BytesIO()) as axes:
        values = np.array([[grid.get((x, y), np.nan) for x in xs] for y in ys])
        shades = axes.imshow(values, origin="lower", aspect="auto", cmap="viridis").norm
        axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
        axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])
        for (x, y), value in grid.items():
            text, colour = (
                ("diverged", "black")
                if np.isnan(value)
                else (format(value, digits), "white" if shades(value) < 0.6 else "black")
            )
            axes.text(xs.index(x), ys.index(y), text, ha="center", va="center", color=colour, size=8)
    return _url(svg)
