"""What can be said of a share or a ranking from a finite number of images."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ap2serve.promises.scores import Floats

_BISECTIONS = 40


def upper_bounds(events: ArrayLike, trials: ArrayLike, risk: float = 0.05) -> Floats:
    """Clopper and Pearson's exact bound on each rate: it is too low with a chance of at most `risk`."""
    counts, totals = (np.atleast_1d(np.asarray(values, np.int64)) for values in (events, trials))
    log_factorials = np.concatenate([[0], np.log(np.arange(1, totals.max() + 1)).cumsum()])
    # The binomial's lower tail, from its largest term down to where the terms no longer count.
    k = counts[:, None] - np.arange(min(counts.max(), 20 + 10 * math.isqrt(counts.max())) + 1)
    n, possible, k = totals[:, None], k >= 0, k.clip(0)
    log_ways = np.where(possible, log_factorials[n] - log_factorials[k] - log_factorials[n - k], -np.inf)
    low, high = counts / (totals + 1), np.ones(len(counts))
    for _ in range(_BISECTIONS):
        rate = (low + high) / 2
        with np.errstate(divide="ignore", invalid="ignore"):  # with no trial but events, the rate reaches 1
            tail = np.exp(log_ways + k * np.log(rate)[:, None] + (n - k) * np.log1p(-rate)[:, None]).sum(1)
        low, high = np.where(tail <= risk, low, rate), np.where(tail <= risk, rate, high)
    return np.where(counts < totals, high, 1.0)


class Ranking(NamedTuple):
    """For each wrong answer, the share of right ones that were doubted less; and the reverse. Ties count half."""

    of_wrong: Floats
    of_right: Floats

    @classmethod
    def of(cls, doubts: Floats, wrong: NDArray[np.bool_]) -> "Ranking":
        return cls(shares_below(doubts[wrong], doubts[~wrong]), shares_below(-doubts[~wrong], -doubts[wrong]))

    def less(self, other: "Ranking") -> "Ranking":
        """The paired difference from another score's ranking of the same answers."""
        return Ranking(self.of_wrong - other.of_wrong, self.of_right - other.of_right)

    @property
    def auroc(self) -> float:
        return float(self.of_wrong.mean())

    @property
    def standard_error(self) -> float:
        """DeLong's. It needs two wrong answers and two right ones."""
        return math.sqrt(sum(shares.var(ddof=1) / len(shares) for shares in self))


def shares_below(values: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    below = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return below / (2 * len(ordered))
