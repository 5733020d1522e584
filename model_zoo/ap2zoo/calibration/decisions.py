"""Certifies thresholds for `max_error`, by testing them in a fixed order (Learn then Test).

The fitting images choose the score, the thresholds and where the order begins. The held-out images only count
errors. A threshold is certified for a rate if its exact bound, and that of each one before it, is no higher.
To break the promise, the first threshold whose true rate is too high must pass, and that has a chance of 5%.
"""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.methods import Method
from ap2serve.promises.decisions import DecisionRule
from ap2serve.promises.doubts import CONFIDENCE, all_doubts
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Floats, Scores
from ap2zoo.calibration.evidence import ONE_PASS_METHODS, Evidence
from ap2zoo.calibration.statistics import Ranking, upper_bounds

log = logging.getLogger(__name__)

_STEPS = 50  # finer steps accept under a point more, and come twice as close to breaking the promise
_MARGIN = 1e-3  # keeps a threshold off a score that many images share, where rounding would decide for them
_CLEAR_GAIN, _CLEAR_STANDARD_ERRORS, _LEAST_ERRORS = 0.005, 3, 20  # the gain is in AUROC


class Outcomes(NamedTuple):
    """Of each labelled image."""

    doubts: dict[str, Floats]
    wrong: NDArray[np.bool_]
    familiar: NDArray[np.bool_]

    @classmethod
    def of(cls, scores: Scores, labels: NDArray[Any]) -> "Outcomes":
        assert scores.novelty is not None
        return cls(
            all_doubts(scores), scores.probabilities.argmax(1) != labels, scores.novelty <= UNFAMILIAR_ABOVE
        )

    def counts(self, score: str, thresholds: Floats) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """How many images each threshold accepts, and how many of those wrongly."""
        doubts = self.doubts[score]
        accepted, errors = (
            np.searchsorted(np.sort(doubts[chosen]), thresholds, "right")
            for chosen in (self.familiar, self.familiar & self.wrong)
        )
        return accepted, errors


def decision_rules(evidence: Evidence) -> dict[str, Any]:
    rules = {}
    for method in ONE_PASS_METHODS:
        fitting, held_out = (
            Outcomes.of(part.scores[method], part.labels) for part in (evidence.fitting, evidence.held_out)
        )
        rules[method] = certify(fitting, held_out)
    rule = rules[Method.AP2]
    log.info(
        "The lowest error rate that it can promise among the answers it accepts is %.1f%% (max_error=%g). "
        "It accepts or not by an answer's %s.",
        *(100 * rule.lowest_max_error, rule.lowest_max_error, rule.score),
    )
    return {"decisions": rules}


def certify(fitting: Outcomes, held_out: Outcomes) -> DecisionRule:
    score = _chosen_score(fitting)
    levels = np.linspace(0, 1, _STEPS + 1)[1:]
    thresholds = np.unique((np.quantile(fitting.doubts[score], levels, method="lower") + _MARGIN).round(4))
    thresholds = thresholds[
        _first_step(*fitting.counts(score, thresholds), len(held_out.wrong) / len(fitting.wrong)) :
    ]
    accepted, errors = held_out.counts(score, thresholds)
    bounds = np.maximum.accumulate(upper_bounds(errors, accepted))
    return DecisionRule(
        score=score,
        thresholds=thresholds.tolist(),
        max_errors=(np.ceil(bounds * 1e5) / 1e5).tolist(),
        accepted=accepted.tolist(),
        errors=errors.tolist(),
        images=len(fitting.wrong) + len(held_out.wrong),
    )


def _chosen_score(fitting: Outcomes) -> str:
    """The confidence, unless another score finds errors better than chance could explain."""
    wrong = fitting.wrong[fitting.familiar]
    if min(wrong.sum(), (~wrong).sum()) < _LEAST_ERRORS:
        return CONFIDENCE
    rankings = {name: Ranking.of(doubts[fitting.familiar], wrong) for name, doubts in fitting.doubts.items()}
    gains = {name: ranking.less(rankings[CONFIDENCE]) for name, ranking in rankings.items()}
    clear = {
        name: gain.auroc
        for name, gain in gains.items()
        if gain.auroc > max(_CLEAR_GAIN, _CLEAR_STANDARD_ERRORS * gain.standard_error)
    }
    return max(clear, key=clear.__getitem__, default=CONFIDENCE)


def _first_step(accepted: NDArray[np.int64], errors: NDArray[np.int64], scale: float) -> int:
    """Where the held-out bound is expected to be lowest. Stricter thresholds would fail for want of images."""
    expected = scale * errors + 1
    return int(np.argmin((expected + 2 * np.sqrt(expected)) / np.maximum(accepted, 1)))
