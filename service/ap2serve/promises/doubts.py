"""Scores that rank a classifier's answers, surest first. Bundles name them, so a meaning never changes.

Each has a floor where float32 stops telling images apart, so that all hardware sees the same ties.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ap2serve.promises.scores import Floats, Scores

CONFIDENCE = "confidence"


def _logarithm(values: Floats | None, floor: float) -> Floats | None:
    return None if values is None else np.log(np.maximum(values.astype(np.float64), floor))


def _confidence(scores: Scores) -> Floats | None:
    """The other classes' probabilities are summed, because 1 − confidence rounds to 0 for sure answers."""
    others = scores.probabilities.astype(np.float64)
    others[np.arange(len(others)), others.argmax(1)] = 0
    return _logarithm(others.sum(1), 1e-20)


def _variance(scores: Scores) -> Floats | None:
    if scores.variances is None:
        return None
    return _logarithm(
        scores.variances[np.arange(len(scores.variances)), scores.probabilities.argmax(1)], 1e-8
    )


def _logit_margin(scores: Scores) -> Floats | None:
    """The answer's lead over its closest rival, in standard deviations of independent logits."""
    if scores.logit_variances is None:
        return None
    means, variances = scores.logit_means.astype(np.float64), scores.logit_variances
    answer = np.arange(len(means)), scores.probabilities.argmax(1)
    leads = (means[answer][:, None] - means) / np.sqrt(variances[answer][:, None] + variances + 1e-6)
    leads[answer] = np.inf
    return np.asarray(-leads.min(1))


def _normalised_logit(scores: Scores, order: int) -> Floats:
    """The largest centred logit over their p-norm. It mends models whose softmax ranks errors badly."""
    centred = scores.logit_means - scores.logit_means.mean(1, np.float64, keepdims=True)
    return np.asarray(-100 * centred.max(1) / (np.linalg.norm(centred, order, axis=1) + 1e-6))


# None where the method lacks what the score needs.
DOUBTS: dict[str, Callable[[Scores], Floats | None]] = {
    CONFIDENCE: _confidence,
    "entropy": lambda scores: _logarithm(scores.entropy, 1e-4),
    "variance": _variance,
    "mutual_information": lambda scores: _logarithm(scores.mutual_information, 1e-4),
    "logit_margin": _logit_margin,
    "normalised_logit_2": partial(_normalised_logit, order=2),
    "normalised_logit_4": partial(_normalised_logit, order=4),
}


def all_doubts(scores: Scores) -> dict[str, Floats]:
    return {name: values for name, doubt in DOUBTS.items() if (values := doubt(scores)) is not None}
