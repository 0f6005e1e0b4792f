"""A matrix of numbers, from text as spreadsheets, MATLAB, pandas, R and ImageJ save it."""

import csv
import json
import re
from collections.abc import Sequence

import numpy as np

SHORTEST_COUNT = 4  # 0, 1, 2 could be a kernel's own values


def text_matrix(data: bytes) -> np.ndarray:
    """Cells lie between spaces, tabs, commas or semicolons. Beside any but commas, a comma is a decimal point."""
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    lines = [line.rstrip(" \t,;") for line in lines if line.strip(" \t,;") and not line.startswith(("# ", "% "))]
    if not lines:
        raise ValueError("it holds no numbers")
    delimiter = next((mark for mark in ";\t," if mark in lines[-1].strip()), " ")
    if delimiter == " ":
        lines = [line.strip() for line in lines]
    rows = _without_labels(list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    for number, row in enumerate(rows, 1):
        if wrong := [cell for cell in row if _number(cell) is None]:
            raise ValueError(f"row {number} of the matrix has {wrong[0]!r:.40} where a number should be")
        if len(row) != len(rows[0]):
            raise ValueError(f"row {number} of the matrix has {len(row)} numbers, but the first has {len(rows[0])}")
    return np.array([[_number(cell) for cell in row] for row in rows])


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _without_labels(rows: list[list[str]]) -> list[list[str]]:
    """Titles and headings go, and a first column that names or counts the rows."""
    titles = next((n for n, row in enumerate(rows) if not _are_words(row)), 0)
    named = titles > 0 and rows[titles - 1][0] == "" and len(rows[titles - 1]) == len(rows[titles])
    rows = rows[titles:]
    while all(row[0] == "" for row in rows):
        rows = [row[1:] for row in rows]
    corner = rows[0][0] == ""
    if len(rows) > 1 and _are_counts(rows[0][corner:], surely=corner or len(rows) == len(rows[0]) + 1):
        rows = rows[1:]
    first = [row[0] for row in rows]
    if len(rows[0]) > 1 and (_are_words(first) or _are_counts(first, corner or named or len(rows[0]) == len(rows) + 1)):
        rows = [row[1:] for row in rows]
    return rows


def _are_words(cells: Sequence[str]) -> bool:
    """A spreadsheet's errors, such as #N/A, are not."""
    return all(_number(cell) is None and not re.match("#[A-Z]", cell) for cell in cells)


def _are_counts(cells: Sequence[str], surely: bool) -> bool:
    """`surely` is for when an empty corner, or a square rest, already speaks for labels."""
    counts = ([str(n) for n in range(start, start + len(cells))] for start in (0, 1))
    return len(cells) >= (2 if surely else SHORTEST_COUNT) and list(cells) in counts
