"""What a classifier can automate at which rate, and what the next rate would take."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import OptionError
from ap2serve.inference.options import as_text, parse_options
from ap2serve.promises.decisions import MOST_CALIBRATION_IMAGES, USUAL_RATES, rounded_up
from ap2serve.promises.misses import items_for
from ap2serve.promises.scores import Scores
from ap2serve.tasks.classification import Classification
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.intervals import share, shown, wilson
from ap2zoo.evaluation.metrics import Judged
from ap2zoo.evaluation.tables import Fields, Table

_RATES = USUAL_RATES[1:]
_FEW_CLASSES = 10


def plan(task: Classification, variant: Variant, scores: Scores, labels: NDArray[Any]) -> Fields:
    """As plain values. Rates above 5% are listed only until one is certified, and a class gets its lowest."""
    predicted, risks = scores.probabilities.argmax(1), Judged(scores.probabilities, labels).risks()
    found: Fields = {"method": str(variant), "acceptance": [], "misses": [], "more_labels": []}

    def accepted(**promise: object) -> NDArray[np.bool_]:
        return task.acceptance(variant.method, parse_options((variant._asdict() | promise).items()))(scores)

    for rate in _RATES:
        best = wilson((int(np.flatnonzero(risks <= rate).max(initial=-1)) + 1) / len(labels), len(labels))
        row: Fields = {"max_error": rate, "in_hindsight": best, "accepted": None, "errors": None}
        found["acceptance"].append(row)
        try:
            kept = accepted(max_error=rate)
            row |= {"accepted": share(kept), "errors": share((predicted != labels)[kept]), "refusal": None}
        except OptionError as error:
            row["refusal"] = str(error)
        if rate >= 0.05 and row["accepted"]:
            break
    if variant.calibration != "full" or variant.method not in task.manifest.calibration.decisions:
        return found
    few = task.class_items if len(task.class_items) <= _FEW_CLASSES else {}
    for index, (name, items) in enumerate(few.items()):
        for rate in [rate for rate in _RATES if items >= items_for(rate)][: 2 if len(few) <= 3 else 1]:
            kept = accepted(max_miss={name: rate})
            passed = kept & (predicted != index)
            row = {"max_miss": {name: rate}, "accepted": share(kept), "passed": share(passed)}
            found["misses"].append(row | {"missed": share(passed[labels == index])})
    return found | {"more_labels": list(_more_labels(task, variant.method, few))}


def _more_labels(task: Classification, method: str, class_items: dict[str, int]) -> Iterator[Fields]:
    rule = task.manifest.calibration.decisions[method]
    for rate in [rate for rate in _RATES if rate < rule.lowest_max_error][-1:]:
        needed = rule.images_for(rate, rule.errors[0])
        extra = needed - rule.images if needed and needed <= MOST_CALIBRATION_IMAGES else None
        yield {"promise": f"max_error={rate}", "class": None, "items": extra}
    for name, items in class_items.items():
        for rate in [rate for rate in _RATES if items < items_for(rate)][-1:]:
            more = math.ceil((items_for(rate) - items) * task.items_per_trial)
            yield {"promise": f"max_miss={name}:{rate}", "class": name, "items": more}


def plan_tables(found: Fields) -> list[Table]:
    errors = [["max_error", "accepted", "errors among them", "accepted in hindsight"]]
    misses = [["max_miss", "accepted", "accepted as another class", "of that class, missed"]]
    more = [["to reach", "more items", "of"]]
    notes = [
        "In brackets are 95% intervals. Hindsight picks the best threshold afterwards, and promises nothing."
    ]
    if not found["more_labels"]:
        notes += [row["refusal"] for row in found["acceptance"] if row["refusal"]][-1:]
    for rows, option, keys, listed in (
        (errors, "max_error", ("accepted", "errors", "in_hindsight"), found["acceptance"]),
        (misses, "max_miss", ("accepted", "passed", "missed"), found["misses"]),
    ):
        for row in listed:
            rows.append([text := str(as_text(row[option])), *(shown(row[key]) for key in keys)])
            if (rate := row.get("errors") or row.get("missed")) and rate["low"] > float(text.split(":")[-1]):
                notes.append(f"{option}={text} does not hold here. Run `ap2 calibrate` on images like these.")
    for row in found["more_labels"]:
        count = f"about {rounded_up(row['items']):,}" if row["items"] else "enough to train a better model"
        more.append([row["promise"], count, row["class"] or "all classes, mixed as in your traffic"])
    tables = [
        Table(f"What {found['method']} can accept without review", errors, "\n".join(notes)),
        Table("The same, where the cost is a missed image of one class", misses),
        Table("What calibration needs for the next rate", more),
    ]
    return [table for table in tables if table.rows[1:]]
