"""A regression's columns, and how the network sees them.

Between a cell and the network a row is held as *codes*, one float a column: the number in the user's units, or the
category's index, or NaN for an empty cell.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, model_validator

from ap2serve.records import Positive, Record, require_distinct

_Floats = NDArray[np.floating[Any]]


class Column(Record):
    """The network gets (value − mean) / std, or a 0 or 1 for each category."""

    name: str = Field(min_length=1)
    mean: FiniteFloat = 0.0
    std: Positive = 1.0
    boolean: bool = False  # True and False are read as 1 and 0
    categories: tuple[str, ...] = ()
    may_be_empty: bool = False  # an empty cell gives zeros, and 1 in a further input of the network

    @model_validator(mode="after")
    def _has_distinct_categories(self) -> Self:
        require_distinct(map(category_key, self.categories), "category")
        return self

    @cached_property
    def codes(self) -> dict[str, int]:
        """By `category_key`."""
        return {category_key(name): index for index, name in enumerate(self.categories)}

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) + self.may_be_empty


def heading_key(name: str) -> str:
    """Columns' names match in any letter case and spacing."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def category_key(cell: str) -> str:
    """So do categories. A data frame turns 007 into 7 or 7.0, so those are one too."""
    key = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    whole = re.fullmatch(r"(\d+)(?:\.0*)?", key)
    return (whole[1].lstrip("0") or "0") if whole else key


def means_and_stds(columns: Sequence[Column]) -> tuple[_Floats, _Floats]:
    return np.array([column.mean for column in columns]), np.array([column.std for column in columns])


def standardise(codes: _Floats, columns: Sequence[Column]) -> NDArray[np.float32]:
    """Training and serving both go through here."""
    mean, std = means_and_stds(columns)
    with np.errstate(over="ignore"):
        scaled = np.asarray((codes - mean) / std, np.float32)
    if not any(column.categories or column.may_be_empty for column in columns):
        return scaled
    parts: list[NDArray[Any]] = []
    for column, code, value in zip(columns, codes.T[..., None], scaled.T[..., None], strict=True):
        empty = np.isnan(code)
        parts.append(
            code == range(len(column.categories)) if column.categories else np.where(empty, 0, value)
        )
        parts += [empty] * column.may_be_empty
    return np.hstack(parts, dtype=np.float32)


def made_up_codes(columns: Sequence[Column], count: int, seed: int) -> _Floats:
    random = np.random.default_rng(seed)
    codes = random.normal(*means_and_stds(columns), (count, len(columns)))
    for index, column in enumerate(columns):
        if column.categories:
            codes[:, index] = random.integers(len(column.categories), size=count)
        if column.may_be_empty:
            codes[1::3, index] = np.nan
    return codes
