"""Finds the rows that a spreadsheet adds to sum up the others."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

_WORDS = (
    "(?:grand |sub-?)?totals?|totale|totaal|sum|suma|soma|somme|summe|gesamt(?:ergebnis|summe)?|ergebnis|razem|итого"
    "|всего|合計|合计|总计|總計"
)
_TOTAL = re.compile(rf"(?:{_WORDS})\W*", re.IGNORECASE)
_SUBTOTAL = re.compile(rf"(?:{_WORDS})\b.{{0,40}}|.{{0,40}}\b(?:{_WORDS})\W*", re.IGNORECASE)
_AVERAGE = re.compile(
    r"(?:average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|среднее|平均)\W*", re.IGNORECASE
)
_FOOT = 4  # rows
_FEWEST_ROWS = 10  # among fewer, a label or a sum alone can be chance
_ROUNDING = 1e-4


def total_rows(cells: Sequence[Sequence[str]], numbers: _Floats, targets: int) -> list[int]:
    """`cells` are columns of text. `numbers` is (rows, columns), with the targets last and NaN where there is none.

    A total shows by its label together with a sum. At the table's head or foot, either is enough.
    """
    count, values = len(numbers), np.nan_to_num(numbers)
    edges = {0, *range(count - _FOOT, count)} if count > _FEWEST_ROWS else set()
    # A label that also stands within the table is a category.
    found = {row for rows in _labelled(cells, _TOTAL) if rows <= edges for row in rows}
    labelled, averages = (set[int]().union(*_labelled(cells, label)) for label in (_SUBTOTAL, _AVERAGE))
    not_categories = {row for rows in _labelled(cells, _AVERAGE) if rows <= edges for row in rows}
    start, above = 0, np.cumsum(values, 0) - values
    for row in sorted(labelled):
        hopeful = (_close(above[row] - above[start], values[row]) & (values[row] != 0)).any()
        if row in found or (hopeful and _sums_up(values[row], values[start:row]).any()):
            found.add(row)
            start = row + 1
    for row in sorted(edges - found):
        others = np.arange(count) < row if row else np.arange(count) > 0
        others[list(found)] = False
        sums, filled = _sums_up(values[row], values[others]), np.count_nonzero(values[row])
        if row in averages and others.any():
            near = np.abs(values[row] - values[others].mean(0)) < 0.05 * values[others].std(0)
            sums = sums | (near & (row in not_categories or 2 * near.sum() > filled))
        named = row in labelled or row in not_categories
        if 2 * sums.sum() > filled or sums[len(sums) - targets :].any() or (named and sums.any()):
            found.add(row)
    return sorted(found)


def _labelled(cells: Sequence[Sequence[str]], label: re.Pattern[str]) -> Iterator[set[int]]:
    """The rows that have such a label, for each column."""
    for column in cells:
        if labels := set(filter(label.fullmatch, set(column))):
            yield {row for row, cell in enumerate(column) if cell in labels}


def _sums_up(row: _Floats, others: _Floats) -> NDArray[np.bool_]:
    """For each column. A sum stands out from its terms; a 0 among values that cancel does not."""
    return np.asarray((np.abs(row) > np.abs(others).max(0, initial=0)) & _close(others.sum(0), row))


def _close(sums: _Floats, row: _Floats) -> NDArray[np.bool_]:
    return np.isclose(sums, row, rtol=_ROUNDING, atol=0)
