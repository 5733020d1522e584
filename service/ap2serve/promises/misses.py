"""`max_miss`: how much of a class may be accepted under another label. docs/decisions.md explains the guarantee."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.binomial import RISK, allowed_events, chances_to_pass, lower_tails
from ap2serve.promises.conformal import class_scores
from ap2serve.promises.decisions import DecisionRule, leaders
from ap2serve.promises.doubts import DOUBTS
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Floats, Scores


class MissRule(NamedTuple):
    """Accepts an answer if each promised class is its label, or has a conformal score above that class's limit."""

    limits: Mapping[int, float]
    doubt: tuple[str, float] | None = None  # with `max_error`, the score of doubt and its threshold

    def accepts(self, scores: Scores) -> NDArray[np.bool_]:
        if scores.novelty is None:
            return np.zeros(len(scores.probabilities), bool)
        accepted = scores.novelty <= UNFAMILIAR_ABOVE
        if self.doubt:
            score, threshold = self.doubt
            sure = np.asarray(DOUBTS[score](scores)) <= threshold
            return accepted & sure & _passes(leaders(scores.probabilities), self.limits)
        found, labels = class_scores(scores.probabilities), scores.probabilities.argmax(1)
        for index, limit in self.limits.items():
            accepted &= (labels == index) | (found[:, index] > limit)
        return accepted


def _passes(answers: Floats, limits: Mapping[int, float]) -> NDArray[np.bool_]:
    """From `leaders`, which is all that is stored of a trial. Other classes count as being as likely as the third."""
    labels, rivals, rival_scores, third_scores = answers.T
    passed = np.ones(len(answers), bool)
    for index, limit in limits.items():
        passed &= (labels == index) | (np.where(rivals == index, rival_scores, third_scores) > limit)
    return passed


def miss_limit(ascending_scores: Sequence[float], rate: float, risk: float) -> float | None:
    """From the class's own items alone, so the mix of classes does not matter. None if they are too few."""
    allowed = allowed_events(len(ascending_scores), rate, risk)
    return None if allowed < 0 else ascending_scores[-1 - allowed]


def items_for(rate: float, risk: float = RISK) -> int:
    """The fewest of a class that certify the rate."""
    return math.ceil(min(math.log(risk) / math.log1p(-rate), 1e15))


def lowest_max_miss(items: int, risk: float = RISK) -> float:
    return math.ceil(1e5 * (1 - math.pow(risk, 1 / items))) / 1e5


def with_max_error(
    limits: Mapping[int, float], rule: DecisionRule, rate: float, risk: float
) -> MissRule | None:
    """Tests the thresholds of `rule` anew, on the trials that the limits let through."""
    trials = np.array(rule.trials, float).reshape(-1, 6)
    steps, wrong, _, _, rival_scores, third_scores = trials[_passes(trials[:, 2:], limits)].T
    accepted = np.searchsorted(steps, np.arange(len(rule.thresholds)), "right")
    expected = np.append(0, np.cumsum(2 - rival_scores - third_scores))[accepted]
    # The order begins where the model's own probabilities expect a pass. Of like chances it takes the latest.
    first = int(np.argmax(chances_to_pass(expected, accepted, rate, risk) * accepted**0.1))
    # Each limit stops just short of an error. The bound allows for one such choice, so the others count as errors.
    unseen = max(sum(limit > 0 for limit in limits.values()) - 1, 0)
    tails = lower_tails(np.append(np.ones(unseen), wrong) > 0, rate)[unseen + accepted[first:]]
    passed = int(np.cumprod(tails <= risk).sum())
    return MissRule(limits, (rule.score, rule.thresholds[first + passed - 1])) if passed else None
