"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps with grouped thousands."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from numpy.typing import NDArray


class Notation:
    """`doubt` words the fault of a cell that only another notation can read."""

    def __init__(self, decimal: str, group: str, doubt: str) -> None:
        self.decimal, self.doubt = decimal, doubt
        whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+"
        digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+" if decimal else whole
        self._pattern = re.compile(rf"[+-]?(?:{digits})(?:[eE][+-]?\d+)?")
        self._plain = str.maketrans(decimal, "." * len(decimal), group + " '’")

    def number(self, cell: str) -> float:
        """NaN for a cell that is none."""
        text = unicodedata.normalize("NFKC", cell).replace("−", "-")
        return float(text.translate(self._plain)) if self._pattern.fullmatch(text) else math.nan

    def numbers(self, cells: Sequence[str]) -> NDArray[np.float64]:
        if self.decimal == "." and not re.search("[_nN]", "".join(cells)):  # float() takes 1_0, nan and inf
            with suppress(ValueError):
                return np.array([cell or "nan" for cell in cells], np.float64)
        found = {cell: self.number(cell) for cell in set(cells)}
        return np.array([found[cell] for cell in cells], np.float64)


_OTHER_MARK = "does not fit the other cells' decimal {}. Use one decimal mark throughout"
_EITHER = (
    "has a mark that could set off decimals or thousands. Use decimal points and no thousands separators"
)
POINTS = Notation(".", ",", _OTHER_MARK.format("point"))
COMMAS = Notation(",", ".", _OTHER_MARK.format("comma"))
PLAIN = Notation(".", "", _EITHER)
_WHOLE = Notation("", "", f"{_EITHER}, with commas between cells")


def is_number(cell: str) -> bool:
    return not (math.isnan(POINTS.number(cell)) and math.isnan(COMMAS.number(cell)))


def notation_of(columns: Sequence[Sequence[str]], *, usually_points: bool) -> Notation:
    """One decimal mark holds for all cells, so that those with only one reading settle the likes of 1,234.

    With `usually_points`, 1.234 needs no such evidence.
    """
    if usually_points and not any("," in "".join(cells) for cells in columns):
        return PLAIN
    votes = [
        math.isnan(COMMAS.number(cell)) - math.isnan(POINTS.number(cell)) for cell in set(chain(*columns))
    ]
    if not any(votes):
        return PLAIN if usually_points else _WHOLE
    return POINTS if sum(votes) >= 0 else COMMAS
