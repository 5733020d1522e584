"""Split conformal prediction: a set or an interval holds all that scores no higher than enough held-out truths."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ap2serve.errors import OptionError
from ap2serve.promises.scores import Floats

DEFAULT_COVERAGE = 0.95


def class_scores(probabilities: Floats) -> Floats:
    """A class's conformal score is 1 − its probability, or 0 for the likeliest, so that no set is empty."""
    scores = 1 - probabilities.astype(np.float64)
    scores[np.arange(len(scores)), probabilities.argmax(1)] = 0
    return scores


def threshold(ascending_scores: Sequence[float], coverage: float) -> float | None:
    """The ⌈(n + 1)·coverage⌉-th smallest of n scores, or None if there are too few."""
    rank = max(math.ceil(round((len(ascending_scores) + 1) * coverage, 9)), 1)
    return ascending_scores[rank - 1] if rank <= len(ascending_scores) else None


def by_class(scores: Sequence[float], labels: Sequence[int], classes: int) -> list[list[float]]:
    lists: list[list[float]] = [[] for _ in range(classes)]
    for label, score in zip(labels, scores, strict=True):
        lists[label].append(score)
    return lists


def class_limits(
    ascending_scores: Sequence[float], labels: Sequence[int], classes: int, coverage: float
) -> list[float]:
    """Each class's threshold, from its own images. A class with too few has none, and so is in every set."""
    scores = by_class(ascending_scores, labels, classes)
    return [math.inf if (limit := threshold(own, coverage)) is None else limit for own in scores]


def score_limits(
    fitted: Mapping[Any, Sequence[Sequence[float]]],
    method: str,
    coverage: float | None,
    *,
    promises: str,
    examples: str,
    obstacle: str | None = None,
) -> list[float] | None:
    """The threshold of each of a method's lists of scores, or None where the promise was not fitted.

    Only a `coverage` that was asked for, and cannot be kept, is an error. `promises` and `examples` are its nouns.
    """
    lists = fitted.get(method, [])
    found = (threshold(scores, coverage or DEFAULT_COVERAGE) for scores in lists)
    limits = [limit for limit in found if limit is not None]
    if obstacle:
        reason = obstacle
    elif not lists:
        reason = f"{promises} are fitted for {' and '.join(fitted)}, not for {method}"
    elif len(limits) < len(lists):
        count = min(map(len, lists))
        reason = (
            f"The model's {count} held-out {examples} support a coverage of at most "
            f"{math.floor(1e6 * count / (count + 1)) / 1e6}. Ask for less, or calibrate on more {examples}"
        )
    else:
        return limits
    if coverage is None:
        return None
    raise OptionError(f"A coverage of {coverage} cannot be kept. {reason}.", code="coverage_unavailable")
