"""Labelled rows from a table, and what kind of column each input is."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from ap2serve.errors import DataError
from ap2serve.promises.scores import Floats
from ap2serve.tables.cells import TRUTHS, Fault, is_empty
from ap2serve.tables.columns import Column, category_key
from ap2serve.tables.numerals import is_number
from ap2serve.tables.table import CsvTable, ParsedRows
from ap2serve.text import counted, listed, quoted
from ap2zoo.data.class_matching import is_slip, spelling_key
from ap2zoo.data.options import DataOptions
from ap2zoo.tables.rows import Rows, Schema

log = logging.getLogger(__name__)

MAX_CATEGORIES = 1000

_MAX_VALUES = 250_000_000  # in the network's inputs for all rows, which is 1 GB
_FEW = 12  # so many values like 1st or 36 months are categories; more are quantities or dates
_SAMPLED = 2000
_QUANTITY = re.compile(r"(?:[A-Z]{3} |R\$|\W{1,3})?\d.*|[^\W\d]{3,9}\.?[ -]\d\d?,? \d{4}")
_IDENTIFIER = re.compile(
    r"(.*[\W_])?(id|no|nr|number|index|row|#)\.?|(?-i:.*[a-z]I[dD])|unnamed: 0", re.IGNORECASE
)
_ADVICE = (
    "Correct the cells, or remove their rows. To leave a column out, name it in --ignore. "
    "If its values are categories, name it in --category."
)


def labelled_rows(path: str | Path, columns: Schema, options: DataOptions) -> Rows:
    table = CsvTable(
        Path(path), [column.name for column in (*columns.targets, *columns.inputs)], options.encoding
    )
    codes, faults = _without_totals(table, table.read(*columns), options.total_rows)
    table.refuse(faults)
    return Rows.of(codes, len(columns.inputs))


def _without_totals(table: CsvTable, reading: ParsedRows, choice: str | None) -> tuple[Floats, list[Fault]]:
    doubtful = [] if choice == "keep" else reading.doubtful
    faults = [fault for fault in reading.faults if fault.row not in doubtful]
    if not choice:
        problem = "this may be a total of other rows. Give --total-rows drop or --total-rows keep"
        faults += [Fault(row, None, problem) for row in doubtful]
    return np.delete(reading.codes, reading.totals + doubtful, 0), faults


def training_rows(
    table: CsvTable,
    targets: Sequence[str],
    ignored: Sequence[str],
    categories: Sequence[str],
    total_rows: str | None = None,
) -> tuple[list[Column], list[Column], Rows]:
    """The inputs, which are all other columns, the targets, and their rows. Scales are not fitted yet."""
    targets = list(dict.fromkeys(map(table.name, targets)))
    names, forced = table.names_besides([*targets, *ignored]), set(map(table.name, categories))
    if not names:
        raise DataError(f"{table.path} has no column left to predict from.")
    if unused := forced.intersection([*targets, *map(table.name, ignored)]):
        raise DataError(f"--category is for inputs, but {listed(sorted(unused))} is a target or ignored.")
    outputs = [_numbers(name, table.cells(name)) for name in targets]
    kinds = [_kind(name, table.cells(name), name in forced) for name in names]
    codes, faults = _without_totals(table, table.read(kinds, outputs), total_rows)
    inputs, faults = [], table.name_faults([*ignored, *categories]) + faults
    for kind, values in zip(kinds, codes.T, strict=False):
        inputs.append(column := _as_used(kind, values))
        cells = table.cells(kind.name)
        if cells and (problem := _unfit(column, cells, values, kind.name in forced, faults)):
            faults.append(Fault(None, kind.name, problem))
    table.refuse(faults, _ADVICE)
    if (width := sum(column.width for column in inputs)) * len(codes) > _MAX_VALUES:
        raise DataError(
            f"With their categories, {len(codes)} rows have {width} values each; the limit is {_MAX_VALUES:,} in "
            "all. Use a sample of the rows, or name the column with most categories in --ignore."
        )
    for column, values in zip(inputs, codes.T, strict=False):
        _describe(column, values)
    return inputs, outputs, Rows.of(codes, len(inputs))


def _kind(name: str, cells: Sequence[str], forced: bool) -> Column:
    """Where much of a column is numbers, the rest are faults, and do not make it a column of categories."""
    filled = [cell for cell in cells if not is_empty(cell)]
    sample = filled[:: len(filled) // _SAMPLED + 1]
    plain = sum(is_number(cell) or cell.casefold() in TRUTHS for cell in sample)
    quantities = set(filter(_QUANTITY.fullmatch, sample))
    if not forced and (2 * plain >= len(sample) or len(quantities) > _FEW):
        return _numbers(name, filled).model_copy(update={"may_be_empty": True})
    usual = sorted((found[0][0] for found in _spellings(cells, category_key)), key=category_key)
    return Column(name=name, categories=tuple(usual), may_be_empty=True)


def _spellings(cells: Sequence[str], key: Callable[[str], str]) -> list[list[tuple[str, int]]]:
    """Those that share a key, with their counts, the commonest first."""
    spellings: dict[str, list[tuple[str, int]]] = {}
    for cell, count in Counter(" ".join(cell.split()) for cell in cells if cell).most_common():
        spellings.setdefault(key(cell), []).append((cell, count))
    return list(spellings.values())


def _numbers(name: str, cells: Collection[str]) -> Column:
    """A column that is mostly 0 and 1 may be a count, unless it also says True or False."""
    counts = Counter(cells)
    words = sum(count for cell, count in counts.items() if cell.casefold() in TRUTHS)
    truths = words + counts["0"] + counts["1"]
    return Column(name=name, boolean=2 * truths > len(cells) if words else truths == len(cells))


def _as_used(kind: Column, codes: Floats) -> Column:
    """Without what only a total had. The codes are changed to match."""
    filled, categories = ~np.isnan(codes), kind.categories
    if categories:
        used, codes[filled] = np.unique(codes[filled].astype(int), return_inverse=True)
        categories = tuple(categories[code] for code in used)
    return Column(name=kind.name, boolean=kind.boolean, categories=categories, may_be_empty=not filled.all())


def _unfit(
    column: Column, cells: Sequence[str], codes: Floats, forced: bool, faults: list[Fault]
) -> str | None:
    filled, count = np.count_nonzero(~np.isnan(codes)), len(column.categories)
    if not filled and not any(fault.column == column.name for fault in faults):
        return "every cell is empty. Name it in --ignore"
    if count > MAX_CATEGORIES:
        return f"it has {count} different texts, and the limit is {MAX_CATEGORIES} categories. Name it in --ignore"
    if not forced and count > _FEW and 2 * count > filled:
        return (
            f"{count} of its {filled} texts differ, such as {quoted(column.categories[0])}, so it looks like an "
            "identifier. Name it in --ignore, or in --category if it is none"
        )
    for (usual, most), *others in _spellings(cells, spelling_key) if count and not forced else ():
        for cell, times in others:
            if category_key(cell) != category_key(usual) or not is_slip(cell, times, most):
                return (
                    f"{quoted(usual)} and {quoted(cell)} could be one category or two. Rename one, or name the "
                    "column in --category, which joins only what differs in case or spacing"
                )
    if (
        not count
        and _IDENTIFIER.fullmatch(column.name)
        and len(set(codes)) == filled > _FEW
        and not (codes % 1).any()
    ):
        return "it numbers the rows, so it looks like an identifier. Name it in --ignore, or rename it if it is none"
    return None


def _describe(column: Column, codes: Floats) -> None:
    name = quoted(column.name)
    if column.categories:
        categories = counted(len(column.categories), "category", "categories")
        log.info("The column %s has %s: %s", name, categories, listed(column.categories))
    elif len(codes) > _FEW and (np.diff(np.sort(codes)) == 1).all():
        log.warning("The column %s counts up by one. If it is an identifier, name it in --ignore.", name)
    if column.may_be_empty:
        empty = counted(int(np.isnan(codes).sum()), "empty cell")
        log.info("The column %s has %s. Such cells are filled, and the model is told which.", name, empty)
