"""The columns in which `ap2 predict` shows images' predictions, with a line for each image and method."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from ap2serve.inference.options import Options
from ap2serve.inference.task import Task
from ap2serve.writers import Cell, Lines

Row = dict[str, Any]  # the fields of a prediction, or the `name` and `error` of a file that has none

_ANSWER = ("label", "labels", "class_index", "confidence")
_DOUBT = ("entropy", "mutual_information", "novelty", "unfamiliar", "prediction_set")


def csv_lines(task: Task, options: Options, rows: Iterator[Row]) -> Lines:
    first = next(rows)
    offered = {tensor.name for tensor in task.signature().outputs}
    before = ["name", "method", *(field for field in (*_ANSWER, *_DOUBT) if field in offered)]
    before += ["decision"] if options.decides else []
    after = [field for field in ("review_reason",) if field in first] + ["error"]
    classes, features = task.output_names, range(len(first.get("embedding") or ()))
    per_class = [f"{field}:{name}" for field in ("probability", "variance") for name in classes]
    yield [*before, *per_class, *(f"embedding:{k}" for k in features), *after]
    for row in _estimates(chain([first], rows)):
        yield [
            *map(row.get, before),
            *_by_class(row, "probabilities", len(classes)),
            *_by_class(row, "variances", len(classes)),
            *(row.get("embedding") or [None] * len(features)),
            *map(row.get, after),
        ]


def table_lines(task: Task, options: Options, rows: Iterator[Row]) -> Lines:
    """An image with several labels has a line for each."""
    classes, asked = task.output_names, ["decision"] if options.decides else []
    has_sets = any(tensor.name == "prediction_set" for tensor in task.signature().outputs)
    yield [
        "file",
        "method",
        "label",
        *asked,
        "probability",
        "entropy",
        "novelty",
        "prediction set" * has_sets,
        "",
    ]
    for row in _estimates(rows):
        means, variances = (_by_class(row, field, len(classes)) for field in ("probabilities", "variances"))
        novelty = (
            "" if row["novelty"] is None else f"{row['novelty']:.2f}" + " unfamiliar" * row["unfamiliar"]
        )
        doubts: list[Cell] = [
            f"{row['entropy']:.3f}",
            novelty,
            ", ".join(row["prediction_set"] or ()),
            row.get("review_reason"),
        ]
        labels = [row["label"]] if row["labels"] is None else row["labels"]
        shown = [(classes[k], _probability(means[k], variances[k])) for k in map(classes.index, labels)]
        for label, probability in shown or [("(none)", "")]:
            yield [row["name"], row["method"], label, *map(row.get, asked), probability, *doubts]


def _estimates(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        yield row
        compared = (row.get("comparisons") or {}).values()
        yield from (other for other in compared if other["method"] != row["method"])


def _by_class(row: Row, field: str, count: int) -> list[float | None]:
    """None for a class that `top_k` has left out."""
    values = dict(zip(row.get("class_indices") or range(count), row.get(field) or (), strict=False))
    return [*map(values.get, range(count))]


def _probability(mean: float | None, variance: float | None) -> str:
    spread = "" if variance is None else f" ± {variance**0.5:.3f}"
    return "" if mean is None else f"{mean:.3f}{spread}"
