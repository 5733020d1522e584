"""The text of `ap2 predict`, for any task. It comes a line at a time, so a stopped run keeps its rows."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any

from ap2serve.text import printable, spreadsheet_cell

Cell = str | float | list[str] | None
Lines = Iterator[Sequence[Cell]]  # the headings, and then each row

_SIGNED_NUMBER = re.compile(r"\s*[+-][.,]?\d[\d.,'’\s]*([eE][+-]?\d+)?\s*")
_MEASURED_LINES, _WIDEST_COLUMN = 33, 60


def csv_text(lines: Lines, delimiter: str = ",", decimal_mark: str = ".") -> Iterator[str]:
    # `writerow` returns what `write` does.
    writer = csv.writer(SimpleNamespace(write=str), delimiter=delimiter, lineterminator="\n")
    for line in lines:
        yield writer.writerow([_text(cell, _not_a_formula, decimal_mark) for cell in line])


def table_text(lines: Lines) -> Iterator[str]:
    """The first lines set the columns' widths."""
    texts = ([_text(cell, str) for cell in line] for line in lines)
    first = list(islice(texts, _MEASURED_LINES))
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*first, strict=True)]
    for line in chain(first, texts):
        yield "  ".join(map(str.ljust, line, widths)).rstrip() + "\n"


def json_text(
    head: dict[str, Any], key: str, rows: Iterable[Any], tail: Callable[[], dict[str, Any]] = dict
) -> Iterator[str]:
    """One object. Nothing comes before the first row, so that a refused option leaves no half of it."""
    opening, started = json.dumps(head | {key: []}).removesuffix("]}"), False
    for row in rows:
        yield f"{',' if started else opening}\n{json.dumps(row)}"
        started = True
    rest = "".join(f", {json.dumps(name)}: {json.dumps(value)}" for name, value in tail().items())
    yield f"{'' if started else opening}\n]{rest}}}\n"


def _text(cell: Cell, guard: Callable[[str], str], decimal_mark: str = ".") -> str:
    if isinstance(cell, list):  # as a CSV record whose delimiter is `|`
        cell = "|".join(
            '"' + n.replace('"', '""') + '"' if "|" in n or n.startswith('"') else n for n in cell
        )
    if isinstance(cell, str):
        return guard(printable(cell))
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else f"{cell:.7g}".replace(".", decimal_mark)


def _not_a_formula(text: str) -> str:
    return text if _SIGNED_NUMBER.fullmatch(text) else spreadsheet_cell(text)
