"""The points of the report's figures, by variant. The plots and the JSON both take them from here."""

import numpy as np

from ap2zoo.evaluation import label_metrics, metrics
from ap2zoo.evaluation.comparison import Comparison

Curves = dict[str, dict[str, list[float]]]

_RISK_POINTS, _SPREAD_POINTS = 200, 2000


def reliability(comparison: Comparison) -> Curves:
    curves, labels = {}, comparison.labels
    for name, scores in comparison.scores.items():
        probabilities = scores.probabilities
        if labels.ndim == 2:
            bins = label_metrics.reliability(probabilities, labels)
        else:
            bins = metrics.reliability(probabilities.max(1), probabilities.argmax(1) == labels)
        curves[name] = {key: values.tolist() for key, values in bins._asdict().items()}
    return curves


def risk(comparison: Comparison) -> Curves:
    count = len(comparison.labels)
    risk_curve = label_metrics.risk_curve if comparison.labels.ndim == 2 else metrics.risk_curve
    # Among the first few images, one error would swamp the curve.
    shown = np.unique(np.linspace(count // 10, count - 1, _RISK_POINTS).astype(int))
    return {
        name: {
            "answered": ((shown + 1) / count).tolist(),
            "errors": risk_curve(scores.probabilities, comparison.labels)[shown].tolist(),
        }
        for name, scores in comparison.scores.items()
    }


def spread(comparison: Comparison) -> Curves:
    """Standard deviations of single probabilities."""
    sampled = np.sqrt(np.ravel(getattr(comparison.reference, "variances", ())))
    shown = np.random.default_rng(0).permutation(np.flatnonzero(sampled > 1e-4))[:_SPREAD_POINTS]
    return {
        name: {"sampled": sampled[shown].tolist(), "one_pass": np.sqrt(s.variances.ravel()[shown]).tolist()}
        for name, s in comparison.against_reference.items()
        if s.variances is not None
    }
