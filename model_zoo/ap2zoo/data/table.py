"""A CSV table of numbers under named columns, as people and spreadsheets save it."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ap2serve.errors import DataError
from ap2serve.internal import quoted
from ap2zoo.data.csv_rows import DELIMITERS, Row, csv_rows, read_csv_text
from ap2zoo.data.images import listed
from ap2zoo.data.numerals import NotANumberError, read_numbers
from ap2zoo.data.rows import Rows

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 100_000_000

_HEAD_LINES = 50
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Table:
    """The header is the first row that has one of `expected`. Names match in any letter case and spacing."""

    def __init__(self, path: Path, expected: Sequence[str], encoding: str | None = None) -> None:
        self._path = path = path.expanduser()
        if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
            raise DataError(f"{path} is over the limit of {MAX_TABLE_BYTES // 10**6} MB. Use a sample of it.")
        text = read_csv_text(path, encoding)
        self._delimiter, self._header = _find_header(text, expected, path)
        below = (row for row in csv_rows(text, self._delimiter, path) if row.line > self._header.line)
        # Two files joined end to end repeat the header.
        self._rows = [row for row in below if row.cells != self._header.cells]
        if not self._rows:
            raise DataError(f"{path} has no rows below its header.")
        for row in self._rows:
            if any(row.cells[len(self._header.cells) :]):
                raise DataError(
                    f"{path}, line {row.line} has more cells than the header. Look for an unquoted "
                    f"{self._delimiter!r}, or a column with no name."
                )

    def name(self, wanted: str) -> str:
        """As the header spells it."""
        return self._header.cells[self._column(wanted)]

    def names_besides(self, others: Sequence[str]) -> list[str]:
        taken = set(map(self._column, others))
        for column, name in enumerate(self._header.cells):
            if not name and any(row.cell(column) for row in self._rows):  # a data frame's index, as a rule
                log.warning("%s: column %d has no name, so it is left out.", self._path, column + 1)
        return [name for column, name in enumerate(self._header.cells) if name and column not in taken]

    def rows(self, inputs: Sequence[str], targets: Sequence[str], advice: str = "") -> Rows:
        """`advice` is a further way out for an input that is not a number."""
        columns = [self._column(name) for name in (*inputs, *targets)]
        cells = [row.cell(column) for row in self._rows for column in columns]

        def place(index: int) -> str:
            row, column = divmod(index, len(columns))
            name = self._header.cells[columns[column]]
            return f"{self._path}, line {self._rows[row].line}, column {quoted(name)}"

        try:
            values = read_numbers(cells, place, usually_points=self._delimiter != ";")
        except NotANumberError as error:
            (index,) = error.args
            fault = f"{quoted(cells[index])} is not a plain number" if cells[index] else "the cell is empty"
            further = advice if index % len(columns) < len(inputs) else ""
            raise DataError(
                f"{place(index)}: {fault}. Correct it, or remove the row. {further}".strip()
            ) from None
        if np.abs(values).max() > _FLOAT32_MAX:
            raise DataError(f"{place(int(np.abs(values).argmax()))}: the number is too large for float32.")
        features, labels = np.split(values.reshape(-1, len(columns)), [len(inputs)], axis=1)
        return Rows(features.astype(np.float32), labels)

    def _column(self, name: str) -> int:
        cells = self._header.cells
        found = [i for i, cell in enumerate(cells) if cell == name]
        found = found or [i for i, cell in enumerate(cells) if _key(cell) == _key(name)]
        if not found:
            raise _no_column(self._path, name, self._header)
        if len(found) > 1:
            raise DataError(
                f"{self._path} has {len(found)} columns called {quoted(name)}. Rename all but one."
            )
        return found[0]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _find_header(text: str, expected: Sequence[str], path: Path) -> tuple[str, Row]:
    """With its delimiter. Of rows with such a name the fullest wins, since a title may have one too."""
    head = "".join(text.splitlines(keepends=True)[:_HEAD_LINES])
    candidates = [(mark, row) for mark in DELIMITERS for row in csv_rows(head, mark, path)]
    if not candidates:
        raise DataError(f"{path} is empty.")
    keys = set(map(_key, expected))
    named = [(mark, row) for mark, row in candidates if keys.intersection(map(_key, row.cells))]
    if not named:
        _, wordiest = max(candidates, key=lambda found: sum(c[:1].isalpha() for c in found[1].cells))
        raise _no_column(path, expected[0], wordiest)
    return max(named, key=lambda found: sum(map(bool, found[1].cells)))


def _no_column(path: Path, name: str, header: Row) -> DataError:
    found = listed([cell[:40] for cell in header.cells if cell])
    return DataError(
        f"{path} has no column {quoted(name)}. Line {header.line}, taken as its header, has {found}."
    )
