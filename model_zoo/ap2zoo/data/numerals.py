"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps with grouped thousands."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.internal import quoted


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_GROUPS = {".": ",", ",": "."}  # by decimal mark
_PATTERNS = {decimal: _pattern(decimal, group) for decimal, group in _GROUPS.items()}


class NotANumberError(Exception):
    """Its argument is the cell's index."""


def read_numbers(
    cells: Sequence[str], place: Callable[[int], str], *, usually_points: bool
) -> NDArray[np.float64]:
    """One decimal mark holds for all cells, so that those with only one reading settle the likes of 1,234.

    `place` names a cell by its index. With `usually_points`, 1.234 needs no such evidence.
    """
    if usually_points and not re.search("[_nN]", "".join(cells)):  # float() would take 1_0, nan and inf
        with suppress(ValueError):
            return np.array(cells, np.float64)
    texts = [unicodedata.normalize("NFKC", cell).replace("−", "-") for cell in cells]
    witnesses: dict[str, int] = {}  # decimal mark -> the first cell that only it can read
    for index, text in enumerate(texts):
        marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
        if not marks:
            raise NotANumberError(index)
        if len(marks) == 1:
            witnesses.setdefault(marks[0], index)
    if len(witnesses) > 1:
        first, second = (f"{place(index)} has {quoted(cells[index])}" for index in sorted(witnesses.values()))
        raise DataError(f"{first}, but {second}. Use one decimal mark throughout.")
    unsure = (i for i, text in enumerate(texts) if "," in text or ("." in text and not usually_points))
    if not witnesses and (index := next(unsure, -1)) >= 0:
        raise DataError(
            f"{place(index)}: the mark in {quoted(cells[index])} could set off decimals or thousands. "
            "Save the table with commas between cells, decimal points and no thousands separators."
        )
    decimal = next(iter(witnesses), ".")
    plain = str.maketrans(decimal, ".", _GROUPS[decimal] + " '’")
    return np.array([text.translate(plain) for text in texts], np.float64)
