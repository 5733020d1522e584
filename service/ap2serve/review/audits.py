"""What labelled audits say of a promise. docs/review.md explains the guarantees."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ap2serve.promises.binomial import RISK

TESTED_AUDITS = 5000  # of one promise, the latest. Leaving older ones out only makes a stop less likely
_WORSE_ODDS = np.array([[2.0], [5.0], [10.0]])  # of a failure, as multiples of the promised ones
# While promises hold, their evidence grows by at most 1 a check on average, and an audit is at most 2 checks.
_ENOUGH_EVIDENCE = 2 * 10_000 / RISK


class Check(NamedTuple):
    measure: str  # automated, error or miss
    class_name: str  # of a miss
    promised: float  # or 0
    event: int  # 1 if the image counts towards the measure


def checks(promises: Mapping[str, Any], accepted: bool, answer: str, truth: str | None) -> Iterator[Check]:
    wrong = int(accepted and answer != truth)
    yield Check("automated", "", 0, int(accepted))
    if accepted and promises.get("max_error"):
        yield Check("error", "", promises["max_error"], wrong)
    if truth in (promises.get("max_miss") or {}):
        yield Check("miss", str(truth), promises["max_miss"][truth], wrong)


def is_broken(newest_first: Sequence[int], promised: float) -> bool:
    """Shiryaev and Roberts's test: the likelihood ratio of a worse rate, summed over when it may have begun.

    So a long sound period earns no credit that a bad one would first have to use up.
    """
    steps = np.asarray(newest_first) * np.log(_WORSE_ODDS) - np.log1p(promised * (_WORSE_ODDS - 1))
    return bool(np.exp(steps.cumsum(1).clip(-50, 50)).mean(0).sum() >= _ENOUGH_EVIDENCE)


def interval(events: int, trials: int) -> tuple[float, float]:
    """Holds the true rate after every trial at once, at 95%: Robbins's mixture, with Jeffreys's prior."""
    others = trials - events
    mixture = (
        math.lgamma(events + 0.5) + math.lgamma(others + 0.5) - math.lgamma(trials + 1) - math.log(math.pi)
    )

    def edge(outside: float) -> float:
        inside = events / trials
        while abs(outside - inside) > 1e-7:
            rate = (inside + outside) / 2
            fits = events * math.log(rate) + others * math.log1p(-rate) > mixture + math.log(RISK)
            inside, outside = (rate, outside) if fits else (inside, rate)
        return outside

    return edge(0.0), edge(1.0)
