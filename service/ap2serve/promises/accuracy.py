"""A classifier's accuracy on many images, estimated without labels. docs/monitoring.md explains the method."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt

from ap2serve.records import Record

LEAST_ESTIMATED_IMAGES = 200  # distinct ones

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


class Traffic(NamedTuple):
    """What the estimate reads of each image."""

    classes: NDArray[Any]  # predicted
    shortfalls: NDArray[Any]  # the usual confidence of that class, less the image's
    unfamiliar: NDArray[Any]


class Signs(NamedTuple):
    baseline: float  # the accuracy on undamaged images with these predictions
    guessing: float  # the accuracy if they said nothing of the true classes
    shortfall: float
    collapse: float  # how far the predictions' mix has moved, where there is other evidence of damage
    damaged: bool  # there is such evidence


class Accuracy(NamedTuple):
    estimated: float
    baseline: float


def signs(fit: AccuracyFit, traffic: Traffic) -> Signs:
    """Damage drives images into a few classes, but so may a change of season. The evidence tells them apart."""
    count, usual = len(traffic.classes), np.array(fit.counts)
    mix, usual_mix = np.bincount(traffic.classes, minlength=len(usual)) / count, usual / usual.sum()
    # Two samples of one mix differ too, and with many classes that is most of their distance.
    by_chance = (1 - mix @ mix) / max(count - 1, 1) + (1 - usual_mix @ usual_mix) / (usual.sum() - 1)
    moved = np.sqrt(max(np.square(mix - usual_mix).sum() - by_chance, 0))
    shortfall = traffic.shortfalls.mean()
    error = traffic.shortfalls.std() * np.sqrt(1 / count + (mix**2 / (usual + 1)).sum())
    evidence = max(
        (shortfall - _CHANCE_ERRORS * error) / _CLEAR_SHORTFALL,
        (traffic.unfamiliar.mean() - _CHANCE_UNFAMILIAR) / _CLEAR_UNFAMILIAR,
    )
    return Signs(
        _share(float(mix @ fit.accuracies)),
        float(mix @ usual_mix),
        float(shortfall),
        float(moved) * _share(evidence),
        bool(evidence > 0),
    )


def estimate_accuracy(fit: AccuracyFit, traffic: Traffic) -> Accuracy:
    baseline, guessing, shortfall, collapse, damaged = signs(fit, traffic)
    estimated = baseline - fit.shortfall_slope * shortfall - fit.collapse_slope * collapse
    # Where one class is nearly all there is, guessing it scores high, and must not hide a drop.
    estimated = _share(max(estimated, min(guessing, baseline / 2)))
    # A shortfall within chance may only mean that calibration drew easy images of these classes.
    return Accuracy(estimated, baseline if damaged else min(baseline, estimated))


def fingerprints(columns: Mapping[str, Any]) -> list[tuple[float, ...]]:
    """Equal for an image that is sent again. The rounding hides what the size of its batch changes."""
    parts = columns["logit_means"].max(1), columns["entropy"], columns["novelty"]
    rows = zip(*map(np.ndarray.tolist, parts), strict=True)  # for one image, NumPy's calls cost the most
    return [(logit // 1e-4, entropy // 1e-4, novelty // 1e-4) for logit, entropy, novelty in rows]


def why_no_estimate(unnoticed_damage: Sequence[str]) -> str:
    if not unnoticed_damage:
        return "It has no fit for that. Run `ap2 calibrate` on labelled images to get one."
    return (
        f"At calibration, damage ({', '.join(unnoticed_damage)}) cost it accuracy that the estimate did not show. "
        "Label a random sample of its images instead."
    )


def traffic_of(
    fit: AccuracyFit, method: str, probabilities: NDArray[Any], unfamiliar: NDArray[Any]
) -> Traffic:
    """From a method's fully calibrated probabilities."""
    classes = probabilities.argmax(1)
    return Traffic(classes, np.array(fit.confidences[method])[classes] - probabilities.max(1), unfamiliar)


def _share(value: float) -> float:
    return float(min(max(value, 0), 1))
