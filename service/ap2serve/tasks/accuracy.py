"""A classifier's accuracy on many images, estimated without labels. docs/monitoring.md explains the method."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt

from ap2serve.format.manifest import Record

LEAST_ESTIMATED_IMAGES = 200

# The signs of damage count from the first figure of each pair, and count in full from the sum of both.
_CHANCE_ERRORS, _CLEAR_SHORTFALL = 3, 0.05  # standard errors; confidence
_CHANCE_UNFAMILIAR, _CLEAR_UNFAMILIAR = 0.1, 0.2  # shares of the images

_Slope = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class AccuracyFit(Record):
    """The lists go by predicted class. Averaged over undamaged images, they hold for any mix of true classes."""

    confidences: dict[str, list[FiniteFloat]]  # for ap1 and ap2
    accuracies: list[FiniteFloat]
    counts: list[NonNegativeInt]  # of calibration's predictions
    shortfall_slope: _Slope = 0.7
    collapse_slope: _Slope = 0.75

    def covers(self, classes: int) -> bool:
        lengths = {len(self.accuracies), len(self.counts), *map(len, self.confidences.values())}
        return lengths == {classes} and sum(self.counts) > 1


class Seen(NamedTuple):
    """What the estimate reads of each image."""

    classes: NDArray[Any]  # predicted
    shortfalls: NDArray[Any]  # the usual confidence of that class, less the image's
    unfamiliar: NDArray[Any]


class Signs(NamedTuple):
    baseline: float  # the accuracy on undamaged images with these predictions
    guessing: float  # the accuracy if they said nothing of the true classes
    shortfall: float
    collapse: float  # how far the predictions' mix has moved, where there is other evidence of damage


class Accuracy(NamedTuple):
    estimated: float
    baseline: float


def signs(fit: AccuracyFit, seen: Seen) -> Signs:
    """Damage drives images into a few classes, but so may a change of season. The evidence tells them apart."""
    count, usual = len(seen.classes), np.array(fit.counts)
    mix, usual_mix = np.bincount(seen.classes, minlength=len(usual)) / count, usual / usual.sum()
    # Two samples of one mix differ too, and with many classes that is most of their distance.
    by_chance = (1 - mix @ mix) / (count - 1) + (1 - usual_mix @ usual_mix) / (usual.sum() - 1)
    moved = np.sqrt(max(np.square(mix - usual_mix).sum() - by_chance, 0))
    shortfall = seen.shortfalls.mean()
    error = seen.shortfalls.std() * np.sqrt(1 / count + (mix**2 / (usual + 1)).sum())
    evidence = max(
        (shortfall - _CHANCE_ERRORS * error) / _CLEAR_SHORTFALL,
        (seen.unfamiliar.mean() - _CHANCE_UNFAMILIAR) / _CLEAR_UNFAMILIAR,
    )
    return Signs(
        _share(float(mix @ fit.accuracies)),
        float(mix @ usual_mix),
        float(shortfall),
        float(moved) * _share(evidence),
    )


def estimate_accuracy(fit: AccuracyFit, seen: Seen) -> Accuracy | None:
    """None for fewer than `LEAST_ESTIMATED_IMAGES`."""
    if len(seen.classes) < LEAST_ESTIMATED_IMAGES:
        return None
    baseline, guessing, shortfall, collapse = signs(fit, seen)
    estimated = baseline - fit.shortfall_slope * shortfall - fit.collapse_slope * collapse
    # Where one class is nearly all there is, guessing it scores high, and must not hide a drop.
    return Accuracy(_share(max(estimated, min(guessing, baseline / 2))), baseline)


def seen_in(fit: AccuracyFit, method: str, probabilities: NDArray[Any], unfamiliar: NDArray[Any]) -> Seen:
    """From a method's fully calibrated probabilities."""
    classes = probabilities.argmax(1)
    return Seen(classes, np.array(fit.confidences[method])[classes] - probabilities.max(1), unfamiliar)


def _share(value: float) -> float:
    return float(min(max(value, 0), 1))
