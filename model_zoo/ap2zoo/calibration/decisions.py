"""Certifies thresholds for `max_error`, by testing them in a fixed order (Learn then Test).

The fitting items choose the score, the thresholds and where the order begins. With none, the trials' own
confidences do. The trials' labels only count errors.
A threshold is certified for a rate if its exact bound, and that of each one before it, is no higher.
To break the promise, the first threshold whose true rate is too high must pass, and that has a chance of 5%.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.binomial import chances_to_pass
from ap2serve.promises.decisions import USUAL_RATES, DecisionRule, leaders
from ap2serve.promises.doubts import CONFIDENCE, all_doubts
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Floats, Scores
from ap2zoo.calibration.evidence import ONE_PASS_METHODS, Evidence
from ap2zoo.calibration.statistics import Ranking, upper_bounds

_STEPS = 50  # finer steps accept under a point more, and come twice as close to breaking the promise
_FEW_TRIALS = 500  # up to here each trial is a step, since a few errors decide everything
_MARGIN = 1e-3  # keeps a threshold off a score that many images share, where rounding would decide for them
_CLEAR_GAIN, _CLEAR_STANDARD_ERRORS, _LEAST_ERRORS = 0.005, 3, 20  # the gain is in AUROC


class Outcomes(NamedTuple):
    """Of each labelled image."""

    doubts: dict[str, Floats]
    wrong: NDArray[np.bool_]
    familiar: NDArray[np.bool_]
    leaders: Floats | None = None

    @classmethod
    def of(cls, scores: Scores, labels: NDArray[Any]) -> "Outcomes":
        assert scores.novelty is not None
        wrong, familiar = scores.probabilities.argmax(1) != labels, scores.novelty <= UNFAMILIAR_ABOVE
        return cls(all_doubts(scores), wrong, familiar, leaders(scores.probabilities))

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
            Outcomes.of(*part.with_strays(method)) for part in (evidence.fitting, evidence.held_out)
        )
        rules[method] = certify(None if evidence.fitting is evidence.held_out else fitting, held_out)
    return {"decisions": rules}


def certify(fitting: Outcomes | None, held_out: Outcomes) -> DecisionRule:
    score = _chosen_score(fitting) if fitting else CONFIDENCE
    if fitting:
        thresholds = _fitted_thresholds(fitting, score, len(held_out.wrong))
    else:
        thresholds = _own_thresholds(held_out.doubts[score][held_out.familiar])
    accepted, errors = held_out.counts(score, thresholds)
    bounds = np.maximum.accumulate(upper_bounds(errors, accepted))
    return DecisionRule(
        score=score,
        thresholds=thresholds.tolist(),
        max_errors=(np.ceil(bounds * 1e5) / 1e5).tolist(),
        accepted=accepted.tolist(),
        errors=errors.tolist(),
        images=len(held_out.wrong) + (len(fitting.wrong) if fitting else 0),
        trials=_trials(held_out, np.searchsorted(thresholds, held_out.doubts[score])),
    )


def _trials(held_out: Outcomes, steps: NDArray[np.int64]) -> list[Any] | None:
    if held_out.leaders is None:
        return None
    return sorted(np.column_stack([steps, held_out.wrong, held_out.leaders])[held_out.familiar].tolist())


def _fitted_thresholds(fitting: Outcomes, score: str, trials: int) -> Floats:
    """They begin where the held-out bound is expected to be lowest. Stricter ones would fail for want of items."""
    levels = np.linspace(0, 1, _STEPS + 1)[1:]
    thresholds = np.unique((np.quantile(fitting.doubts[score], levels, method="lower") + _MARGIN).round(4))
    accepted, errors = fitting.counts(score, thresholds)
    expected = errors * trials / len(fitting.wrong) + 1
    return thresholds[np.argmin((expected + 2 * np.sqrt(expected)) / np.maximum(accepted, 1)) :]


def _own_thresholds(doubts: Floats) -> Floats:
    """Each lies just below a trial's doubt. They begin where the lowest usual rate is likely to be certified.

    The bound drops only at certain counts: 2% allows no error among 235 items, and one among 236.
    """
    doubts = np.append(np.sort(doubts), 0)  # the logarithms of the errors that the model expects
    thresholds = np.unique((doubts - _MARGIN).round(4))
    accepted = np.searchsorted(doubts, thresholds, "right")
    expected = np.append(0, np.exp(doubts).cumsum())[accepted]
    worth = np.sqrt(accepted) * sum(
        chances_to_pass(expected, accepted, rate) / rate**2 for rate in USUAL_RATES
    )
    first = np.argmax(worth) if worth.any() else len(worth) - 1
    step = 1 if len(doubts) <= _FEW_TRIALS else len(doubts) // _STEPS
    return np.union1d(thresholds[first::step], thresholds[-1:])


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
