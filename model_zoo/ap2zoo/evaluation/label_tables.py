"""What `ap2 evaluate` opens with for a multi-label model."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from ap2zoo.evaluation.intervals import shown
from ap2zoo.evaluation.tables import Table

_MOST_CLASSES = 20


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
