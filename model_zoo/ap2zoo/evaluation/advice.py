"""What `ap2 evaluate` opens with for a classifier: what can be accepted, and where the mistakes are."""

import base64
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import OptionError
from ap2serve.images.png import as_png
from ap2serve.inference.options import parse_options
from ap2serve.promises.doubts import all_doubts
from ap2serve.promises.scores import Scores
from ap2serve.tasks.classification import Classification
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import intervals, metrics
from ap2zoo.evaluation.comparison import Variant

Fields = dict[str, Any]

MAX_ERRORS = (0.01, 0.02, 0.05)
_MISTAKES = 12


def advise(
    task: Classification, data: Pixels, variant: Variant, scores: Mapping[str, Scores], coverage: float | None
) -> Fields:
    """As plain values. All is of `variant`, but for the AUROCs, which are of each method in `scores`."""
    own, labels, classes = scores[str(variant)], np.asarray(data.labels), task.output_names
    predicted = own.probabilities.argmax(1)
    sets = {
        name: _sets(task, variant, own, coverage, per_class)
        for name, per_class in (("coverage", False), ("coverage_per_class", True))
    }
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    return {
        "method": str(variant),
        "accuracy": intervals.share(predicted == labels),
        "acceptance": [_acceptance(task, variant, own, labels, rate) for rate in MAX_ERRORS],
        "classes": [_of_class(k, name, labels, predicted, sets) for k, name in enumerate(classes)],
        "set_sizes": {name: None if s is None else intervals.mean(s.sum(1)) for name, s in sets.items()},
        "confusion": [
            {"true": classes[truth], "predicted": classes[guess], "images": count}
            for (truth, guess), count in sorted(pairs.items())
        ],
        "mistakes": _mistakes(data, own, classes),
        "error_auroc": {name: _aurocs(found, labels) for name, found in scores.items()},
    }


def _acceptance(
    task: Classification, variant: Variant, scores: Scores, labels: NDArray[Any], max_error: float
) -> Fields:
    within = np.flatnonzero(metrics.risk_curve(scores.probabilities, labels) <= max_error)
    hindsight = intervals.wilson(float(within[-1] + 1) / len(labels) if len(within) else 0.0, len(labels))
    found: Fields = {"max_error": max_error, "accepted": None, "errors": None, "in_hindsight": hindsight}
    options = parse_options([*variant._asdict().items(), ("max_error", max_error)])
    try:
        accepted = task.acceptance(variant.method, options)(scores)
    except OptionError as error:
        return found | {"refusal": str(error)}
    wrong = scores.probabilities.argmax(1) != labels
    return found | {
        "accepted": intervals.share(accepted),
        "errors": intervals.share(wrong[accepted]),
        "refusal": None,
    }


def _sets(
    task: Classification, variant: Variant, scores: Scores, coverage: float | None, per_class: bool
) -> NDArray[np.bool_] | None:
    given = [*variant._asdict().items(), ("coverage", coverage), ("coverage_per_class", per_class)]
    try:
        return task.sets(scores.probabilities, variant.method, parse_options(given))
    except OptionError:
        return None


def _of_class(
    index: int,
    name: str,
    labels: NDArray[Any],
    predicted: NDArray[Any],
    sets: Mapping[str, NDArray[np.bool_] | None],
) -> Fields:
    own = labels == index
    return {
        "name": name,
        "images": int(own.sum()),
        "recall": intervals.share(predicted[own] == index),
        **{kind: None if s is None else intervals.share(s[own, index]) for kind, s in sets.items()},
    }


def _mistakes(data: Pixels, scores: Scores, classes: list[str]) -> list[Fields]:
    labels, predicted = np.asarray(data.labels), scores.probabilities.argmax(1)
    wrong = np.flatnonzero(predicted != labels)
    surest = wrong[np.argsort(all_doubts(scores)["confidence"][wrong], kind="stable")[:_MISTAKES]]
    return [
        {
            "file": None if data.files is None else data.files[row],
            "true": classes[labels[row]],
            "predicted": classes[predicted[row]],
            "confidence": float(scores.probabilities[row].max()),
            "picture": "data:image/png;base64," + base64.b64encode(as_png(data.values[row])).decode(),
        }
        for row in surest
    ]


def _aurocs(scores: Scores, labels: NDArray[Any]) -> Fields:
    wrong = scores.probabilities.argmax(1) != labels
    doubts = all_doubts(scores) | ({} if scores.novelty is None else {"novelty": scores.novelty})
    return {name: intervals.auroc(values, wrong) for name, values in doubts.items()}
