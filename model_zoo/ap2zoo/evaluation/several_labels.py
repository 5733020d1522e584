"""How a multi-label model is judged."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ap2serve.errors import DataError
from ap2serve.promises.scores import Scores
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import label_metrics
from ap2zoo.evaluation.comparison import Request, Variant
from ap2zoo.evaluation.evaluate import Measuring
from ap2zoo.evaluation.intervals import shown
from ap2zoo.evaluation.scoring import ImageRuntime
from ap2zoo.evaluation.tables import Table

_MOST_CLASSES = 20
_MEASURES = {
    "accuracy": ("all labels right", ".2%"),
    "f1": ("F1", ".4f"),
    "mean_average_precision": ("mAP", ".4f"),
    "nll": ("NLL", ".4f"),
    "brier": ("Brier", ".4f"),
    "ece": ("ECE", ".4f"),
    "risk_at_90": ("risk at 90%", ".2%"),
    "risk_at_80": ("risk at 80%", ".2%"),
}


def class_table(method: str, classes: Sequence[dict[str, Any]]) -> Table:
    weakest = sorted((c for c in classes if c["images"]), key=itemgetter("average_precision"))[:_MOST_CLASSES]
    rows = [["class", "images", "precision", "recall", "average precision"]]
    rows += [
        [
            c["name"],
            str(c["images"]),
            shown(c["precision"]),
            shown(c["recall"]),
            f"{c['average_precision']:.3f}",
        ]
        for c in weakest
    ]
    note = "In brackets are 95% intervals."
    if left := len(classes) - len(weakest):
        note += f" The JSON has the other {left}."
    return Table(f"Each class under {method}, weakest first", rows, note)


def _without_labels(runtime: ImageRuntime, data: Pixels, source: str, request: Request) -> str:
    raise DataError(
        f"The images in {source} have no labels, and a multi-label model cannot estimate its accuracy "
        "without them. Give a label file."
    )


def _opening(
    runtime: ImageRuntime, data: Pixels, scores: Mapping[Variant, Scores], coverage: float | None
) -> tuple[dict[str, Any], list[Table]]:
    variant = min(scores, key=Variant.precedence)
    rows = label_metrics.by_class(
        scores[variant].probabilities, np.asarray(data.labels), runtime.manifest.classes
    )
    return {"advice": {"method": str(variant), "classes": rows}}, [class_table(str(variant), rows)]


SEVERAL_LABELS = Measuring(label_metrics.quality, _MEASURES, _opening, _without_labels)
