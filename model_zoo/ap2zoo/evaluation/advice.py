"""What `ap2 evaluate` opens with: what can be accepted, and where the mistakes are."""

import base64
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import OptionError
from ap2serve.images.png import as_png
from ap2serve.inference.options import parse_options
from ap2serve.inference.task import Task
from ap2serve.methods import Method
from ap2serve.promises.doubts import all_doubts
from ap2serve.promises.scores import Scores
from ap2serve.tasks.classification import Classification
from ap2zoo.calibration.evidence import Scored
from ap2zoo.data.images import Pixels
from ap2zoo.data.packed import without_temporary_folder
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.intervals import shown
from ap2zoo.evaluation.metrics import Judged
from ap2zoo.evaluation.plan import plan, plan_tables
from ap2zoo.evaluation.tables import Fields, Table

_MISTAKES = 12
_MOST_CLASSES = 20  # with more, only the weakest classes and the commonest confusions are listed
_CLASS_SHARES = {
    "recall": "recall",
    "precision": "precision",
    "coverage": "in its set",
    "coverage_per_class": "with coverage_per_class",
}


def advise(task: Task, scored: Scored, variant: Variant, coverage: float | None) -> Fields:
    """As plain values. All is of `variant`, but for the AUROCs, which are of each method that was scored."""
    key, labels, classes = Method(str(variant)), scored.labels, task.output_names
    own = scored.scores[key]
    answers = Judged(own.probabilities, labels)
    rows = answers.by_class(classes)
    if not isinstance(task, Classification):
        return {"method": str(variant), "classes": rows}
    sets = {
        name: _sets(task, variant, own, coverage, per_class)
        for name, per_class in (("coverage", False), ("coverage_per_class", True))
    }
    for k, row in enumerate(rows):
        row |= {name: None if s is None else intervals.share(s[labels == k, k]) for name, s in sets.items()}
    pairs = Counter(zip(labels.tolist(), own.probabilities.argmax(1).tolist(), strict=True))
    return {
        **plan(task, variant, *scored.with_strays(key)),
        "accuracy": intervals.share(answers.right),
        "classes": rows,
        "set_sizes": {name: None if s is None else intervals.mean(s.sum(1)) for name, s in sets.items()},
        "confusion": [
            {"true": classes[truth], "predicted": classes[guess], "images": count}
            for (truth, guess), count in sorted(pairs.items())
        ],
        "mistakes": surest_mistakes(scored.data, own, classes),
        "error_auroc": {name: _aurocs(found, labels) for name, found in scored.scores.items()},
    }


def _sets(
    task: Classification, variant: Variant, scores: Scores, coverage: float | None, per_class: bool
) -> NDArray[np.bool_] | None:
    given = [*variant._asdict().items(), ("coverage", coverage), ("coverage_per_class", per_class)]
    try:
        return task.sets(scores.probabilities, variant.method, parse_options(given))
    except OptionError:
        return None


def surest_mistakes(data: Pixels, scores: Scores, classes: list[str]) -> list[Fields]:
    labels, predicted = np.asarray(data.labels), scores.probabilities.argmax(1)
    wrong = np.flatnonzero(predicted != labels)
    surest = wrong[np.argsort(all_doubts(scores)["confidence"][wrong], kind="stable")[:_MISTAKES]]
    return [
        {
            "file": None if data.files is None else without_temporary_folder(data.files[row]),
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
    classes = class_table(advice["classes"])
    if "acceptance" not in advice:
        return [classes._replace(title=f"Each class under {advice['method']}, weakest first")]
    classes.rows.append(
        ["(classes in a set)", "", "", "", *(shown(s, ".2f") for s in advice["set_sizes"].values())]
    )
    note = f"With every image accepted, {shown(advice['accuracy'])} are right. {classes.note}"
    details = classes._replace(note=note), _confusion_table(advice), _auroc_table(advice)
    return [*plan_tables(advice), mistakes_table(advice["mistakes"]), *details]


def class_table(classes: list[Fields]) -> Table:
    """Among many classes, those that are surely weak matter, and not those whose one image was wrong."""
    weakest = sorted((c for c in classes if c["images"]), key=lambda c: c["recall"]["high"])[:_MOST_CLASSES]
    shares = {key: heading for key, heading in _CLASS_SHARES.items() if key in classes[0]}
    ranked = ["average precision"] if "average_precision" in classes[0] else []
    rows = [["class", "images", *shares.values(), *ranked]]
    for c in weakest:
        precision = [f"{c['average_precision']:.3f}"] if ranked else []
        rows.append([c["name"], str(c["images"]), *(shown(c[key]) for key in shares), *precision])
    left = len(classes) - len(weakest)
    note = "In brackets are 95% intervals." + f" The JSON of ap2 evaluate has the other {left}." * (left > 0)
    return Table("Each class, weakest first", rows, note)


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
