"""Quality of predicted probabilities (images, classes) against labels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.scores import Floats
from ap2zoo.calibration.statistics import shares_below

Labels = NDArray[np.int64]

ANSWERED_PERCENT = (80, 90)  # where reports read the risk curve

_BINS = 15
_LEAST_PROBABILITY = np.finfo(np.float64).eps  # keeps the NLL finite when the label has probability 0


def accuracy(probabilities: Floats, labels: Labels) -> float:
    return float(np.mean(probabilities.argmax(1) == labels))


def log_losses(probabilities: Floats, labels: Labels) -> Floats:
    of_label = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return np.asarray(-np.log(of_label.clip(_LEAST_PROBABILITY)))


def nll(probabilities: Floats, labels: Labels) -> float:
    return float(log_losses(probabilities, labels).mean())


def squared_errors(probabilities: Floats, labels: Labels) -> Floats:
    """Summed over classes, so from 0 to 2."""
    errors = probabilities.astype(np.float64)
    errors[np.arange(len(labels)), labels] -= 1
    return np.asarray(np.square(errors).sum(1))


def brier(probabilities: Floats, labels: Labels) -> float:
    return float(squared_errors(probabilities, labels).mean())


class Reliability(NamedTuple):
    """Of each bin that has any images."""

    confidence: Floats
    accuracy: Floats
    share: Floats

    @property
    def error(self) -> float:
        return float(np.sum(self.share * np.abs(self.confidence - self.accuracy)))


def reliability(confidence: Floats, correct: NDArray[np.bool_]) -> Reliability:
    """15 equal bins, each closed above; the first takes a confidence of 0 too."""
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], confidence)
    counts = np.bincount(bins, minlength=_BINS)
    used = counts > 0
    mean_confidence, hit_rate = (
        np.bincount(bins, x, _BINS)[used] / counts[used] for x in (confidence, correct)
    )
    return Reliability(mean_confidence, hit_rate, counts[used] / len(bins))


def ece(probabilities: Floats, labels: Labels) -> float:
    return reliability(probabilities.max(1), probabilities.argmax(1) == labels).error


def risk_curve(probabilities: Floats, labels: Labels) -> Floats:
    return risks_by(probabilities.max(1), probabilities.argmax(1) != labels)


def risks_by(confidence: Floats, wrong: NDArray[np.bool_]) -> Floats:
    """The error rate among the 1, 2, ... most confident images. Ties share their errors evenly."""
    _, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(level, wrong) / counts, counts)
    risks: Floats = errors.cumsum() / np.arange(1, len(wrong) + 1)
    return risks


def auroc(familiar: Floats, strange: Floats) -> float:
    """The chance that a strange image scores higher than a familiar one; a tie counts half."""
    return float(shares_below(strange, familiar).mean())


def quality(probabilities: Floats, labels: Labels) -> dict[str, float]:
    return {metric.__name__: metric(probabilities, labels) for metric in (accuracy, nll, brier, ece)}
