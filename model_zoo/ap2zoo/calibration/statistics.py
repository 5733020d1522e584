"""What can be said of a share or a ranking from a finite number of images."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from ap2serve.promises.binomial import RISK
from ap2serve.promises.scores import Floats


def upper_bounds(events: NDArray[np.int64], trials: NDArray[np.int64]) -> Floats:
    """Clopper and Pearson's exact bound on each rate: it is too low with a chance of at most `RISK`."""
    return np.where(events < trials, betaincinv(events + 1, trials - events, 1 - RISK), 1.0)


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
