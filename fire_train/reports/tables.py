"""One table, for the terminal, Markdown and LaTeX; and rows for a spreadsheet."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from fire_train.runtime.files import write_text

LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}
GREEK_CAPITALS = ("gamma", "delta", "theta", "lambda", "xi", "pi", "sigma", "upsilon", "phi", "psi", "omega")
PLAIN_SIGNS = "ßæÆœŒøØłŁ°±×§£–—‘’“”"


class Best(str):
    """The best value of its column."""


@dataclass(frozen=True)
class Table:
    """Each column has a group, which may be empty, and a heading."""

    columns: Sequence[tuple[str, str]]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    notes: Sequence[str] = ()
    numeric: bool = True

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each run of columns with one group, and its length. Empty if no column has a group."""
        runs = [(group, len(list(run))) for group, run in groupby(group for group, _ in self.columns)]
        return runs if any(group for group, _ in runs) else []

    @property
    def legend(self) -> str:
        return " ".join([self.caption, *self.notes])


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _cells(row: Sequence[str], escape: Callable[[str], str], bold: str) -> list[str]:
    return [(bold if isinstance(cell, Best) else "%s") % escape(_one_line(cell)) for cell in row]


def as_text(table: Table) -> str:
    lines = [[heading for _, heading in table.columns], *(_cells(row, str, "%s") for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    groups, start = [], 0
    for group, span in table.groups:
        widths[start] += max(0, len(group) + 2 - sum(width + 2 for width in widths[start : start + span]))
        groups.append(group.rjust(sum(width + 2 for width in widths[start : start + span]) - 2))
        start += span
    body = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines]
    text = ["  ".join(line).rstrip() for line in (groups, *body) if line]
    return "\n".join(["", *text, "", *textwrap.wrap(_one_line(table.legend), 100), ""])


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", _one_line(text))


def as_markdown(table: Table) -> str:
    escape = markdown_text
    headings = [escape(f"{group} {heading}".strip()) for group, heading in table.columns]
    lines = [headings, [":--", *["--:"] * (len(headings) - 1)], *(_cells(row, escape, "**%s**") for row in table.rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escape(_one_line(table.legend))}\n"


def _in_latex(letter: str) -> str:
    """pdfLaTeX stops at a letter that its standard fonts lack, so such a one is written as its code."""
    if letter in LATEX or letter.isascii():
        return LATEX.get(letter, letter)
    if greek := re.fullmatch("GREEK (SMALL|CAPITAL) LETTER ([A-Z]+)", unicodedata.name(letter, "")):
        name = greek[2].lower().replace("lamda", "lambda")
        if name in GREEK_CAPITALS or (greek[1] == "SMALL" and name != "omicron"):
            return f"$\\{name if greek[1] == 'SMALL' else name.title()}$"
    parts = unicodedata.normalize("NFD", letter)
    known = (
        parts[0].isascii() and ord(letter) < 0x180 and "\N{COMBINING OGONEK}" not in parts
    ) or letter in PLAIN_SIGNS
    return letter if known else f"U+{ord(letter):04X}"


def as_latex(table: Table, name: str) -> str:
    """It needs no package. Its label is `tab:` and the plain letters of `name`."""

    def escape(text: str) -> str:
        return "".join(map(_in_latex, unicodedata.normalize("NFKC", text)))

    def figures(text: str) -> str:
        return re.sub(r"-(?=\d)", "$-$", escape(text))

    def line(cells: Iterable[str]) -> str:
        return "    " + " & ".join(cells) + r" \\"

    groups = [rf"\multicolumn{{{span}}}{{c}}{{{escape(group)}}}" for group, span in table.groups]
    return "\n".join(
        [
            r"\begin{table*}",
            r"  \centering\small\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.2}",
            rf"  \begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
            r"    \hline",
            *([line(groups)] if groups else []),
            line(escape(heading) for _, heading in table.columns),
            r"    \hline",
            *(line([*_cells(row[:1], escape, "%s"), *_cells(row[1:], figures, r"\textbf{%s}")]) for row in table.rows),
            r"    \hline",
            r"  \end{tabular}",
            rf"  \caption{{{escape(_one_line(table.legend))}}}",
            rf"  \label{{tab:{re.sub('[^A-Za-z0-9]+', '-', name)}}}",
            "\\end{table*}\n",
        ]
    )


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. NaN is an empty cell."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.6g}"
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value

    csv.writer(text := io.StringIO()).writerows([columns, *(map(cell, row) for row in rows)])
    write_text(path, text.getvalue())
