"""Tests of whether a rate of events is below a promised one."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ap2serve.promises.scores import Floats

RISK = 0.05  # the chance that a request's promises are certified although one of them does not hold


def _masses(events: NDArray[np.int64], trials: NDArray[np.int64], rate: float) -> Floats:
    log_factorials = np.append(0, np.log(np.arange(1, trials.max(initial=0) + 1)).cumsum())
    others = trials - events
    logs = log_factorials[trials] - log_factorials[events] - log_factorials[others.clip(0)]
    return np.exp(np.where(others < 0, -np.inf, logs + events * np.log(rate) + others * np.log1p(-rate)))


def allowed_events(trials: int, rate: float, risk: float) -> int:
    """The most that still certify the rate, or −1."""
    return int((_masses(np.arange(trials), np.full(trials, trials), rate).cumsum() <= risk).sum()) - 1


def lower_tails(happened: NDArray[np.bool_], rate: float) -> Floats:
    """The chance of no more events than there were, in the first 0, 1, 2, ... trials."""
    masses = _masses(happened.cumsum(), np.arange(len(happened)), rate)
    return np.append(1, (happened - rate) * masses).cumsum()


def poisson_bound(events: ArrayLike, risk: float = RISK) -> Floats:
    """On their mean, in Wilson and Hilferty's form, raised so as not to fall below the binomial's. For forecasts."""
    count = np.asarray(events) + 1
    return np.asarray(
        1.01 * count * (1 - 1 / (9 * count) - NormalDist().inv_cdf(risk) / (3 * count**0.5)) ** 3
    )


def chances_to_pass(expected: Floats, trials: NDArray[np.int64], rate: float, risk: float = RISK) -> Floats:
    """About how likely each number of trials is to certify the rate, if so many events are expected in it."""
    allowed = np.searchsorted(poisson_bound(np.arange(trials.max()), risk), rate * trials, "right") - 1
    # The root of a Poisson count is nearly normal, with a standard deviation of a half.
    lead = np.sqrt(allowed.clip(0) + 0.75) - np.sqrt(expected)
    return np.where(allowed < 0, 0, (1 + np.tanh(1.7 * lead)) / 2)


def wilson_bound(rate: float, trials: float, z: float) -> float:
    """An end of Wilson's interval, which has a width even at 0 and 1. A negative `z` gives the lower one."""
    events = rate * trials
    return (events + z**2 / 2 + z * math.sqrt(events * (1 - rate) + z**2 / 4)) / (trials + z**2)
