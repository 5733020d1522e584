"""95% intervals, for figures that other images of the same kind would give a little differently."""

import math
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.binomial import wilson_bound
from ap2serve.promises.scores import Floats
from ap2zoo.calibration.statistics import Ranking

Z_95 = 1.96
_ERRORS_FOR_DELONG = 20


class Measured(TypedDict):
    value: float
    low: float
    high: float


def wilson(value: float, count: float) -> Measured:
    low, high = (wilson_bound(value, count, z) for z in (-Z_95, Z_95))
    return Measured(value=value, low=min(max(low, 0), value), high=max(min(high, 1), value))


def share(events: NDArray[np.bool_]) -> Measured | None:
    return wilson(float(events.mean()), len(events)) if len(events) else None


def normal(value: float, standard_error: float) -> Measured:
    """Of a figure that cannot be negative."""
    return Measured(
        value=value, low=max(value - Z_95 * standard_error, 0), high=value + Z_95 * standard_error
    )


def mean(values: NDArray[Any]) -> Measured | None:
    if len(values) < 2:
        return None
    return normal(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)))


def auroc(doubts: Floats, wrong: NDArray[np.bool_]) -> Measured | None:
    """With few errors DeLong's variance is unreliable, so the largest that an AUROC can have stands in."""
    count: float = min(int(wrong.sum()), int((~wrong).sum()))
    if not count:
        return None
    ranking = Ranking.of(doubts, wrong)
    if count >= _ERRORS_FOR_DELONG and (error := ranking.standard_error):
        count = ranking.auroc * (1 - ranking.auroc) / error**2
    return wilson(ranking.auroc, count)


def shown(figure: Measured | None, form: str = ".1%") -> str:
    return f"{figure['value']:{form}} ({span(figure, form)})" if figure else "-"


def span(figure: Measured | None, form: str) -> str:
    ends = (figure["low"], figure["high"]) if figure else ()
    return "-".join(format(end, form).removesuffix("%") for end in ends)
