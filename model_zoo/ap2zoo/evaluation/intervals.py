"""95% intervals, for figures that other images of the same kind would give a little differently."""

import math
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.scores import Floats
from ap2zoo.calibration.statistics import Ranking
from ap2zoo.evaluation import metrics

Z_95 = 1.96
_RESAMPLES = 100
_ERRORS_FOR_DELONG = 20


class Measured(TypedDict):
    value: float
    low: float
    high: float


def wilson(value: float, count: float) -> Measured:
    """Wilson's interval, which has a width even at 0 and 1."""
    weight = Z_95**2 / count
    centre, half = value + weight / 2, math.sqrt(weight * value * (1 - value) + weight**2 / 4)
    low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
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


def of_quality(probabilities: Floats, labels: metrics.Labels) -> dict[str, Measured | None]:
    """ECE is no mean over images, so its spread comes from resampling them."""
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == labels
    draws = np.random.default_rng(0).integers(len(labels), size=(_RESAMPLES, len(labels)))
    spread = float(np.std([metrics.reliability(confidence[rows], correct[rows]).error for rows in draws]))
    return {
        "accuracy": share(correct),
        "nll": mean(metrics.log_losses(probabilities, labels)),
        "brier": mean(metrics.squared_errors(probabilities, labels)),
        "ece": normal(metrics.reliability(confidence, correct).error, spread),
    }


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
    if figure is None:
        return "-"
    return f"{figure['value']:{form}} ({span(figure, form)})"


def span(figure: Measured, form: str) -> str:
    return "-".join(format(end, form).removesuffix("%") for end in (figure["low"], figure["high"]))
