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
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.intervals import shown
from ap2zoo.evaluation.plan import plan, plan_tables
from ap2zoo.evaluation.tables import Fields, Table

_MISTAKES = 12
_MOST_CLASSES = 20  # with more, only the weakest classes and the commonest confusions are listed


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
        **plan(task, variant, own, labels),
        "accuracy": intervals.share(predicted == labels),
        "classes": [_of_class(k, name, labels, predicted, sets) for k, name in enumerate(classes)],
        "set_sizes": {name: None if s is None else intervals.mean(s.sum(1)) for name, s in sets.items()},
        "confusion": [
            {"true": classes[truth], "predicted": classes[guess], "images": count}
            for (truth, guess), count in sorted(pairs.items())
        ],
        "mistakes": surest_mistakes(data, own, classes),
        "error_auroc": {name: _aurocs(found, labels) for name, found in scores.items()},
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


def surest_mistakes(data: Pixels, scores: Scores, classes: list[str]) -> list[Fields]:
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


def advice_tables(advice: Fields) -> list[Table]:
    details = (part(advice) for part in (_class_table, _confusion_table, _auroc_table))
    return [*plan_tables(advice), mistakes_table(advice["mistakes"]), *details]


def _class_table(advice: Fields) -> Table:
    classes = sorted((c for c in advice["classes"] if c["images"]), key=lambda c: c["recall"]["value"])
    kinds = list(advice["set_sizes"])
    rows = [["class", "images", "recall", "in its set", "with coverage_per_class"]]
    rows += [
        [c["name"], str(c["images"]), *(shown(c[key]) for key in ("recall", *kinds))]
        for c in classes[:_MOST_CLASSES]
    ]
    rows.append(["(classes in a set)", "", "", *(shown(advice["set_sizes"][kind], ".2f") for kind in kinds)])
    left = len(classes) - _MOST_CLASSES
    note = f"With every image accepted, {shown(advice['accuracy'])} are right."
    return Table("Each class, weakest first", rows, note + f" The JSON has {left} more classes." * (left > 0))


def _confusion_table(advice: Fields) -> Table:
    names, pairs = [c["name"] for c in advice["classes"]], advice["confusion"]
    if len(names) > _MOST_CLASSES:
        mixed = sorted((p for p in pairs if p["true"] != p["predicted"]), key=lambda p: -p["images"])
        rows = [[p["true"], p["predicted"], str(p["images"])] for p in mixed[:_MOST_CLASSES]]
        return Table("The commonest confusions", [["true", "predicted", "images"], *rows])
    counts = {(p["true"], p["predicted"]): str(p["images"]) for p in pairs}
    rows = [[truth, *(counts.get((truth, guess), ".") for guess in names)] for truth in names]
    return Table("Confusion: true classes in rows, predicted ones in columns", [["", *names], *rows])


def mistakes_table(mistakes: list[Fields]) -> Table:
    rows = [["labelled", "predicted", "confidence", "file"]]
    rows += [[m["true"], m["predicted"], f"{m['confidence']:.4f}", m["file"] or "-"] for m in mistakes]
    note = "" if mistakes else "There are none."
    return Table(
        "Labels that look wrong: the most confident mistakes", rows, note, [m["picture"] for m in mistakes]
    )


def _auroc_table(advice: Fields) -> Table:
    methods = advice["error_auroc"]
    scores = dict.fromkeys(score for found in methods.values() for score in found)
    rows = [[score, *(shown(found.get(score), ".3f") for found in methods.values())] for score in scores]
    note = (
        "Each score is a way to rank the answers by doubt. 1 puts every error first, and 0.5 is chance.\n"
        "logit_margin and normalised_logit measure the label's lead before the softmax. "
        "ap1 is one plain pass with a temperature."
    )
    return Table("How well each score finds errors (AUROC)", [["score", *methods], *rows], note)
