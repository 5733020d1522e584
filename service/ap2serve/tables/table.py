"""A CSV table under named columns, as people and spreadsheets save it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.tables.cells import Fault, fault_lines, read_column
from ap2serve.tables.columns import Column, heading_key
from ap2serve.tables.numerals import Notation, notation_of
from ap2serve.tables.totals import total_rows
from ap2serve.text import listed, quoted
from ap2serve.text_files import DELIMITERS, Row, csv_rows, read_text

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 100_000_000

_HEAD_LINES = 50


class ParsedRows(NamedTuple):
    codes: NDArray[np.float64]  # (rows, columns), for every row of the table
    faults: list[Fault]
    totals: list[int]  # rows that sum up others. Their cells have no faults
    doubtful: list[int]  # rows that may be totals too, and are read like any other
    notation: Notation


class CsvTable:
    """The header is the row that has most of `expected`. Names match in any letter case and spacing."""

    def __init__(self, path: Path, expected: Sequence[str], encoding: str | None = None) -> None:
        self.path = path = path.expanduser()
        if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
            limit = MAX_TABLE_BYTES // 10**6
            raise DataError(f"{path} is over the limit of {limit} MB. Split it, or use a sample of it.")
        text = read_text(path, encoding)
        self.delimiter, self.header = _find_header(text, expected, path)
        below = (row for row in csv_rows(text, self.delimiter, path) if row.line > self.header.line)
        # Two files joined end to end repeat the header.
        self.rows = [row for row in below if row.cells != self.header.cells]
        if not self.rows:
            raise DataError(f"{path} has no rows below its header.")

    def name(self, wanted: str) -> str:
        """As the header spells it, if it has such a column."""
        return next((self.header.cells[index] for index in self._matches(wanted)), wanted)

    def names_besides(self, others: Sequence[str]) -> list[str]:
        taken = {index for name in others for index in self._matches(name)}
        for index, name in enumerate(self.header.cells):
            if not name and any(self._cells(index)):  # a data frame's index, as a rule
                log.warning("%s: column %d has no name, so it is left out.", self.path, index + 1)
        names = (name for index, name in enumerate(self.header.cells) if name and index not in taken)
        return list(dict.fromkeys(names))

    def cells(self, name: str) -> list[str]:
        """None of them, unless exactly one column has that name."""
        found = self._matches(name)
        return self._cells(found[0]) if len(found) == 1 else []

    def name_faults(self, names: Sequence[str]) -> list[Fault]:
        counts = {name: len(self._matches(name)) for name in names}
        problems = [
            f"there are {count} columns called {quoted(name)}. Rename all but one"
            for name, count in counts.items()
            if count > 1
        ]
        if missing := [name for name, count in counts.items() if not count]:
            problems.append(_no_column(missing, self.header))
        return [Fault(None, None, problem) for problem in problems]

    def read(self, inputs: Sequence[Column], targets: Sequence[Column] = ()) -> ParsedRows:
        columns = [*inputs, *targets]
        cells = [self.cells(column.name) for column in columns]
        numeric = [part for column, part in zip(columns, cells, strict=True) if not column.categories]
        notation = notation_of(numeric, usually_points=self.delimiter != ";")
        codes, faults = np.full((len(self.rows), len(columns)), np.nan), []
        for index, (column, part) in enumerate(zip(columns, cells, strict=True)):
            if part:
                codes[:, index], found = read_column(column, part, notation)
                faults += found
        width = len(self.header.cells)
        # A total's label stands in the first columns, or in one of text.
        places = {0, 1} | {index for c in inputs if c.categories for index in self._matches(c.name)}
        numbers = codes[:, [not column.categories for column in columns]]
        totals, doubtful = total_rows([self._cells(index) for index in places], numbers, len(targets))
        for row in totals:
            log.warning("%s, %s is a total of other rows, so it is left out.", self.path, self.place(row))
        long = [index for index, row in enumerate(self.rows) if any(row.cells[width:])]
        shifted = f"there are more cells than in the header. Look for an unquoted {self.delimiter!r}"
        passed_over = {*totals, *long}
        faults = [
            *self.name_faults([column.name for column in columns]),
            *(Fault(row, None, f"{shifted}, or a column with no name") for row in long),
            *(fault for fault in faults if fault.row not in passed_over),
        ]
        return ParsedRows(codes, faults, totals, doubtful, notation)

    def place(self, row: int) -> str:
        return f"line {self.rows[row].line}"

    def refuse(
        self, faults: Sequence[Fault], advice: str = "Correct the cells, or remove their rows."
    ) -> None:
        if faults:
            count = f"{len(faults)} faults" if len(faults) > 1 else "a fault"
            listing = "".join(f"\n  {line}" for line in fault_lines(faults, self.place))
            cells = any(fault.row is not None for fault in faults)
            raise DataError(f"{self.path} has {count}:{listing}" + f"\n{advice}" * cells)

    def _cells(self, index: int) -> list[str]:
        return [row.cell(index) for row in self.rows]

    def _matches(self, name: str) -> list[int]:
        cells, key = self.header.cells, heading_key(name)
        exact = [index for index, cell in enumerate(cells) if cell == name]
        return exact or [index for index, cell in enumerate(cells) if heading_key(cell) == key]


def _find_header(text: str, expected: Sequence[str], path: Path) -> tuple[str, Row]:
    """With its delimiter. Of rows with as many such names the fullest wins, since a title may have one too."""
    head = "".join(text.splitlines(keepends=True)[:_HEAD_LINES])
    candidates = [(mark, row) for mark in DELIMITERS for row in csv_rows(head, mark, path)]
    if not candidates:
        raise DataError(f"{path} is empty.")
    keys = set(map(heading_key, expected))

    def merit(found: tuple[str, Row]) -> tuple[int, int]:
        # A data frame's index has no name, which must not make its header lose to a row below.
        cells = found[1].cells
        return len(keys.intersection(map(heading_key, cells))), sum(map(bool, cells[1:]))

    best = max(candidates, key=merit)
    if not merit(best)[0]:
        _, wordiest = max(candidates, key=lambda found: sum(c[:1].isalpha() for c in found[1].cells))
        raise DataError(f"{path}: {_no_column(expected, wordiest)}.")
    return best


def _no_column(missing: Sequence[str], header: Row) -> str:
    found = f"Line {header.line}, taken as the header, has {listed([cell for cell in header.cells if cell])}"
    return f"there is no column {' or '.join(map(quoted, missing))}. {found}"
