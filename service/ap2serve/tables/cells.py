"""Cells become codes, whether a file, a request or a data frame holds them. Faults are gathered, not raised."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.tables.columns import Column, category_key, heading_key
from ap2serve.tables.numerals import PLAIN, Notation, is_number
from ap2serve.text import counted, listed, quoted

TRUTHS = {"true": 1.0, "false": 0.0}

_READ_AS_NAN = ("na", "n/a", "nan", "null", "none", "#n/a", "<na>")  # by pandas
_EMPTY = {"", *_READ_AS_NAN, "?", "-", "–", "—"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SHOWN = 10  # faults of one column


class Fault(NamedTuple):
    row: int | None  # None for a fault of the whole column
    column: str | None  # None for a fault of the whole row
    problem: str

    def worded(self, place: Callable[[int], str] | None = None) -> str:
        steps = [place(self.row)] if place and self.row is not None else []
        steps += [f"column {quoted(self.column)}"] if self.column else []
        return f"{', '.join(steps)}: {self.problem}." if steps else f"{self.problem}."


def fault_lines(faults: Sequence[Fault], place: Callable[[int], str]) -> list[str]:
    """Every column that has faults is named, and no column drowns the others."""
    by_column: dict[str | None, list[Fault]] = defaultdict(list)
    for fault in faults:
        by_column[fault.column].append(fault)
    lines = []
    for column, found in by_column.items():
        lines += [fault.worded(place) for fault in found[:_SHOWN]]
        if len(found) > _SHOWN:
            rest = counted(len(found) - _SHOWN, "more fault follows", "more faults follow")
            lines.append(Fault(None, column, f"{rest} those").worded())
    return lines


def is_empty(cell: str) -> bool:
    return cell.casefold() in _EMPTY


def read_column(
    column: Column, cells: Collection[Any], notation: Notation = PLAIN
) -> tuple[NDArray[np.float64], list[Fault]]:
    """A cell with a fault has the code NaN."""
    texts: list[str | None] = []
    if column.categories or (codes := _as_floats(cells)) is None:
        texts = list(map(_text, cells))
        codes = _codes(column, texts, notation)
    doubtful = np.flatnonzero(~(np.abs(codes) <= _FLOAT32_MAX)).tolist()
    faults = []
    for row in doubtful:
        if not math.isnan(codes[row]):
            faults.append(Fault(row, column.name, "the number is infinite, or too large for float32"))
        elif problem := _problem(column, texts[row] if texts else None, notation):
            faults.append(Fault(row, column.name, problem))
    codes[doubtful] = np.nan
    return codes, faults


def _as_floats(cells: Collection[Any]) -> NDArray[np.float64] | None:
    numeric = isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf"
    if numeric or all(isinstance(cell, int | float | np.number | np.bool_ | None) for cell in cells):
        with suppress(OverflowError):
            return np.array(cells, np.float64)
    return None


def _text(cell: Any) -> str | None:
    """None for what Python and data frames hold in place of a value."""
    if isinstance(cell, str | bytes):
        return (cell if isinstance(cell, str) else cell.decode(errors="replace")).strip()
    text = str(cell.item() if hasattr(cell, "numpy") else cell)
    return None if text in ("None", "nan", "<NA>", "NaT") else text


def _codes(column: Column, texts: Sequence[str | None], notation: Notation) -> NDArray[np.float64]:
    if column.categories:
        found = {text: column.codes.get(category_key(text), math.nan) for text in set(texts) if text}
        # pandas reads a category such as None or NA as NaN.
        lost = [column.codes[key] for key in _READ_AS_NAN if key in column.codes]
        absent = lost[0] if len(lost) == 1 and not column.may_be_empty else math.nan
        return np.array([absent if text is None else found.get(text, math.nan) for text in texts], np.float64)
    codes = notation.numbers([text or "" for text in texts])
    if column.boolean:
        for row in np.flatnonzero(np.isnan(codes)).tolist():
            codes[row] = TRUTHS.get((texts[row] or "").casefold(), math.nan)
    return codes


def _problem(column: Column, text: str | None, notation: Notation) -> str | None:
    if not text or is_empty(text):
        found = quoted(text) + " stands for no value" if text else "the cell is empty or NaN"
        return None if column.may_be_empty else f"{found}, and the model needs a value here"
    if column.categories:
        known = listed(column.categories)
        return f"the category {quoted(text)} was not seen in training. The model knows {known}"
    if is_number(text):
        return f"{quoted(text)} {notation.doubt}"
    return f"{quoted(text)} is {'neither True nor False' if column.boolean else 'not a plain number'}"


def read_rows(rows: Any, columns: Sequence[Column]) -> NDArray[np.float64]:
    """The codes of rows in the columns' order, of rows by name, or of columns by name. Raises all faults as one."""
    names = [column.name for column in columns]
    wanted = f"rows of {counted(len(names), 'number or text', 'numbers or texts')}, for {', '.join(names)}"
    try:
        cells = _cells_by_column(rows, names)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"Pass {wanted}: {error}", code="invalid_input") from error
    shapes = {part.shape for part in cells}
    if len(cells) != len(names) or len(shapes) != 1 or cells[0].ndim != 1 or not len(cells[0]):
        raise DataError(f"Pass {wanted}, with one cell for each in every row.", code="invalid_input")
    codes, found = zip(*map(read_column, columns, cells), strict=True)
    if faults := [fault for part in found for fault in part]:
        first = min(fault.row or 0 for fault in faults)
        raise DataError("\n".join(fault_lines(faults, "Row {}".format)), code="invalid_input", index=first)
    return np.stack(codes, 1)


def _cells_by_column(rows: Any, names: Sequence[str]) -> list[NDArray[Any]]:
    """A flat list is one row, or one column if there is only one name."""
    if hasattr(rows, "keys"):
        return [np.atleast_1d(_array(cells)) for cells in _by_name(rows, names)]
    if isinstance(rows, list | tuple) and rows and all(hasattr(row, "keys") for row in rows):
        rows = [_by_name(row, names) for row in rows]
    table = _array(rows)
    if table.ndim < 2:
        if any(isinstance(cell, list | tuple) for cell in table.flat):  # rows of several lengths
            return []
        table = table.reshape(-1, 1) if len(names) == 1 else table.reshape(1, -1)
    return list(table.swapaxes(0, 1))


def _array(cells: Any) -> NDArray[Any]:
    return np.asarray(cells) if hasattr(cells, "__array__") else np.array(cells, object)


def _by_name(named: Any, names: Sequence[str]) -> list[Any]:
    if all(name in named for name in names):
        return [named[name] for name in names]
    spelled = {heading_key(str(key)): key for key in named.keys()}  # noqa: SIM118  # a Series iterates over its values
    keys = [name if name in named else spelled.get(heading_key(name)) for name in names]
    if missing := [name for name, key in zip(names, keys, strict=True) if key is None]:
        message = " ".join(f"The column {quoted(name)} is missing." for name in missing)
        raise DataError(message, code="invalid_input")
    return [named[key] for key in keys]
