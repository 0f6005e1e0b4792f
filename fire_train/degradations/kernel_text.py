"""A matrix of numbers, from text as spreadsheets, MATLAB, pandas, R and ImageJ save it."""

import csv
import json
import re
from collections.abc import Sequence

import numpy as np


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
    if len(rows) > 1 and _counts(rows[0][corner:]) and (corner or _is_numbering(rows, "row")):
        rows = rows[1:]
    first, columns = [row[0] for row in rows], list(zip(*rows, strict=False))
    if len(rows[0]) > 1 and (
        _are_words(first) or (_counts(first) and (corner or named or _is_numbering(columns, "column")))
    ):
        rows = [row[1:] for row in rows]
    return rows


def _are_words(cells: Sequence[str]) -> bool:
    """A spreadsheet's errors, such as #N/A, are not."""
    return all(_number(cell) is None and not re.match("#[A-Z]", cell) for cell in cells)


def _counts(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and list(cells) in ([str(n + start) for n in range(len(cells))] for start in (0, 1))


def _is_numbering(lines: Sequence[Sequence[str]], kind: str) -> bool:
    """Whether a first row or column that counts 0, 1, 2 or 1, 2, 3, with no heading to explain it, is a label."""
    length = len(lines[0])
    if length < 3 or any(len(line) != length for line in lines):
        return False
    values = np.array([[_number(cell) or 0 for cell in line] for line in lines])
    if not np.isfinite(values).all() or np.linalg.matrix_rank(values, 1e-4 * np.abs(values).max()) == 1:
        return False  # the other lines are multiples of it
    whole, square, square_without = (values % 1 == 0).all(), len(lines) == length, len(lines) == length + 1
    if square_without and (not whole or values[0, 0] == 0):
        return True
    if (square and whole) or (length == 3 and not square_without):
        return False
    if not square and not whole:
        return True
    raise ValueError(
        f"its first {kind} counts {', '.join(lines[0][:3])}, which may be labels or values. "
        f"Delete that {kind}, or write {lines[0][0]} as {lines[0][0]}.0 to keep it"
    )
