"""Quality of a multi-label model's probabilities against booleans, both (images, classes)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.promises.scores import PRESENT_ABOVE, Floats
from ap2zoo.evaluation import intervals, metrics

Labels = NDArray[Any]

_LEAST_PROBABILITY = np.finfo(np.float32).eps  # float32 cannot give a class's absence a smaller one


def _all_right(probabilities: Floats, labels: Labels) -> NDArray[np.bool_]:
    return np.asarray(((probabilities > PRESENT_ABOVE) == labels).all(1))


def average_precision(probabilities: Floats, present: Labels) -> float:
    """Of one class: the precision at each of its images' probabilities, averaged."""
    own = probabilities[present]
    hits, claims = (len(among) - np.searchsorted(np.sort(among), own) for among in (own, probabilities))
    return float(np.mean(hits / claims))


def reliability(probabilities: Floats, labels: Labels) -> metrics.Reliability:
    """How often a class is present, against its probability."""
    return metrics.reliability(probabilities.ravel(), labels.ravel())


def risk_curve(probabilities: Floats, labels: Labels) -> Floats:
    """An image is wrong if any label is, and its confidence is the product over its classes."""
    log_confidence = np.log1p(-np.minimum(probabilities, 1 - probabilities), dtype=np.float64).sum(1)
    return metrics.risks_by(log_confidence, ~_all_right(probabilities, labels))


def quality(probabilities: Floats, labels: Labels) -> dict[str, float]:
    """The NLL and the Brier score are summed over an image's classes. F1 counts all classes together."""
    claimed, errors = probabilities > PRESENT_ABOVE, np.abs(probabilities.astype(np.float64) - labels)
    precisions = [average_precision(probabilities[:, k], labels[:, k]) for k in np.flatnonzero(labels.any(0))]
    risks = risk_curve(probabilities, labels)
    return {
        "accuracy": float(_all_right(probabilities, labels).mean()),
        "f1": float(2 * (claimed & labels).sum() / max(claimed.sum() + labels.sum(), 1)),
        "mean_average_precision": float(np.mean(precisions or [0.0])),
        "nll": float(-np.log((1 - errors).clip(_LEAST_PROBABILITY)).sum(1).mean()),
        "brier": float(np.square(errors).sum(1).mean()),
        "ece": reliability(probabilities, labels).error,
        **{f"risk_at_{p}": float(risks[round(p / 100 * len(risks)) - 1]) for p in metrics.ANSWERED_PERCENT},
    }


def by_class(probabilities: Floats, labels: Labels, classes: Sequence[str]) -> list[dict[str, Any]]:
    """A figure that has no images to stand on is None."""
    return [
        {
            "name": name,
            "images": int(present.sum()),
            "precision": intervals.share(present[own > PRESENT_ABOVE]),
            "recall": intervals.share(own[present] > PRESENT_ABOVE),
            "average_precision": average_precision(own, present) if present.any() else None,
        }
        for name, own, present in zip(classes, probabilities.T, labels.T, strict=True)
    ]
