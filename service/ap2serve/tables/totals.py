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


def total_rows(cells: Sequence[Sequence[str]], numbers: _Floats, targets: int) -> tuple[list[int], list[int]]:
    """The totals, and the rows at the table's head or foot that have only a total's label or only one sum.

    `cells` are columns of text. `numbers` is (rows, columns), with the targets last and NaN where there is none.
    """
    count, values = len(numbers), np.nan_to_num(numbers)
    edges = {0, *range(count - _FOOT, count)} if count > _FEWEST_ROWS else set()
    labelled, averages = (set[int]().union(*_labelled(cells, label)) for label in (_SUBTOTAL, _AVERAGE))
    # A label that also stands within the table is a category.
    doubtful = {
        r for label in (_TOTAL, _AVERAGE) for rows in _labelled(cells, label) if rows <= edges for r in rows
    }
    found: list[int] = []
    start, above = 0, np.cumsum(values, 0) - values
    for row in sorted(labelled):
        hopeful = (_close(above[row] - above[start], values[row]) & (values[row] != 0)).any()
        if hopeful and _sums_up(values[row], values[start:row]).any():
            found.append(row)
            start = row + 1
    for row in sorted(edges.difference(found)):
        others = np.arange(count) < row if row else np.arange(count) > 0
        others[[*found, *doubtful]] = False
        sums, filled = _sums_up(values[row], values[others]), np.count_nonzero(values[row])
        near = np.abs(values[row] - values[others].mean(0)) < 0.1 * values[others].std(0)
        is_average = row in averages and 2 * near.sum() > filled
        # A file that is scored may have its total in a column that is not read.
        is_blank = numbers.size and np.isnan(numbers[row]).all()
        named = row in labelled or not any(column[row] for column in cells)
        mostly = 2 * sums.sum() > filled
        if (
            (row in doubtful and (is_average or is_blank))
            or (named and sums.any())
            or (mostly and sums.sum() > 1)
        ):
            found.append(row)
        elif mostly or sums[len(sums) - targets :].any():
            doubtful.add(row)
    return sorted(found), sorted(doubtful.difference(found))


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
