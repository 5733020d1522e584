"""Quality of predicted probabilities (images, classes) against labels: one class an image, or a row of booleans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.scores import PRESENT_ABOVE, Floats
from ap2zoo.data.images import presence
from ap2zoo.evaluation import intervals

_ANSWERED_PERCENT = (80, 90)  # where reports read the risk curve
_BINS, _RESAMPLES = 15, 100
# These keep the NLL finite. In float32, a class's absence cannot have a smaller probability than the second.
_LEAST_PROBABILITY, _LEAST_COMPLEMENT = np.finfo(np.float64).eps, np.finfo(np.float32).eps


class Reliability(NamedTuple):
    """Of each bin that has any forecasts."""

    confidence: Floats
    accuracy: Floats
    share: Floats

    @property
    def error(self) -> float:
        return float(np.sum(self.share * np.abs(self.confidence - self.accuracy)))


def reliability(forecasts: Floats, came_true: NDArray[np.bool_]) -> Reliability:
    """15 equal bins, each closed above; the first takes a confidence of 0 too."""
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], forecasts.ravel())
    counts = np.bincount(bins, minlength=_BINS)
    used = counts > 0
    confidence, accuracy = (
        np.bincount(bins, x.ravel(), _BINS)[used] / counts[used] for x in (forecasts, came_true)
    )
    return Reliability(confidence, accuracy, counts[used] / len(bins))


def average_precision(probabilities: Floats, present: NDArray[np.bool_]) -> float:
    """Of one class: the precision at each of its images' probabilities, averaged."""
    own = probabilities[present]
    hits, claims = (len(among) - np.searchsorted(np.sort(among), own) for among in (own, probabilities))
    return float(np.mean(hits / claims))


class Judged:
    """Each image's answer, judged. With several labels, it is wrong if any is, and its losses are their sums."""

    def __init__(self, probabilities: Floats, labels: NDArray[Any]) -> None:
        self._probabilities, self._several = probabilities, labels.ndim == 2
        classes = probabilities.shape[1]
        self.present = presence(labels, classes)
        errors = np.subtract(probabilities, self.present, dtype=np.float64)
        if self._several:
            self.claimed = probabilities > PRESENT_ABOVE
            self.log_losses = -np.log((1 - np.abs(errors)).clip(_LEAST_COMPLEMENT)).sum(1)
            self._confidence = np.log1p(-np.minimum(probabilities, 1 - probabilities), dtype=np.float64).sum(
                1
            )
            self.forecasts = probabilities, labels  # probabilities, and whether each came true
        else:
            self.claimed = presence(probabilities.argmax(1), classes)
            self.log_losses = -np.log(probabilities[self.present].astype(np.float64).clip(_LEAST_PROBABILITY))
            self._confidence = probabilities.max(1)
            self.forecasts = self._confidence, probabilities.argmax(1) == labels
        self.right: NDArray[np.bool_] = np.asarray((self.claimed == self.present).all(1))
        self.squared_errors: Floats = np.square(errors, out=errors).sum(1)

    def risks(self) -> Floats:
        """The error rate among the 1, 2, ... most confident images. Ties share their errors evenly."""
        _, level, counts = np.unique(-self._confidence, return_inverse=True, return_counts=True)
        errors = np.repeat(np.bincount(level, ~self.right) / counts, counts)
        return np.asarray(errors.cumsum() / np.arange(1, len(errors) + 1))

    def quality(self) -> dict[str, float]:
        """F1 counts all classes together."""
        risks, claimed, present = self.risks(), self.claimed, self.present
        found = {
            "accuracy": self.right.mean(),
            "nll": self.log_losses.mean(),
            "brier": self.squared_errors.mean(),
            "ece": reliability(*self.forecasts).error,
            **{key: risks[count - 1] for key, count in self._answered().items()},
        }
        if self._several:
            found["f1"] = 2 * (claimed & present).sum() / max(claimed.sum() + present.sum(), 1)
            found["mean_average_precision"] = np.mean(list(self._average_precisions().values()) or [0])
        return {key: float(value) for key, value in found.items()}

    def intervals(self) -> dict[str, intervals.Measured | None]:
        """Of the `quality`. ECE is no mean over images, so its spread comes from resampling them."""
        (forecasts, came_true), risks = self.forecasts, self.risks()
        draws = np.random.default_rng(0).integers(len(risks), size=(_RESAMPLES, len(risks)))
        spread = float(np.std([reliability(forecasts[rows], came_true[rows]).error for rows in draws]))
        return {
            "accuracy": intervals.share(self.right),
            "nll": intervals.mean(self.log_losses),
            "brier": intervals.mean(self.squared_errors),
            "ece": intervals.normal(reliability(forecasts, came_true).error, spread),
            **{key: intervals.wilson(float(risks[n - 1]), n) for key, n in self._answered().items()},
        }

    def by_class(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        """A figure that has no images to stand on is None."""
        precisions = self._average_precisions() if self._several else None
        return [
            {
                "name": name,
                "images": int(present.sum()),
                "recall": intervals.share(claimed[present]),
                "precision": intervals.share(present[claimed]),
                **({} if precisions is None else {"average_precision": precisions.get(index)}),
            }
            for index, (name, claimed, present) in enumerate(
                zip(classes, self.claimed.T, self.present.T, strict=True)
            )
        ]

    def _answered(self) -> dict[str, int]:
        return {f"risk_at_{percent}": round(percent / 100 * len(self.right)) for percent in _ANSWERED_PERCENT}

    def _average_precisions(self) -> dict[int, float]:
        given = np.flatnonzero(self.present.any(0)).tolist()
        return {k: average_precision(self._probabilities[:, k], self.present[:, k]) for k in given}
