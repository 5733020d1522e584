"""The output formats of `ap2 predict`. Each writes a batch at a time, so a stopped run keeps its rows."""

import csv
import json
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from ap2serve.errors import Ap2Error
from ap2serve.inference.options import Options
from ap2serve.inference.task import Task
from ap2serve.text import printable, spreadsheet_cell

Fields = dict[str, Any]

_MAX_COLUMN = 60
_NO_LABELS = "(none)"


class Writer(ABC):
    def __init__(self, task: Task, options: Options, names: Sequence[str], stream: TextIO) -> None:
        self.errors: list[dict[str, str]] = []
        self._manifest, self._options, self._names, self._stream = task.manifest, options, names, stream
        self._features = 0
        self._fields = {tensor.name for tensor in task.signature().outputs}  # those that it can fill
        self._started = False

    def write(self, reply: Fields) -> None:
        self._features = len(reply["predictions"][0]["embedding"] or ())
        self._start_once()
        self._write(reply)
        self._stream.flush()

    def report(self, name: str, error: Ap2Error) -> None:
        print(printable(str(error)), file=sys.stderr)
        self.errors.append({"name": name, "error": str(error), "code": error.code})

    def finish(self) -> None:
        self._start_once()

    def _decision(self, estimate: Fields) -> list[str]:
        """A column that is there only if it was asked for."""
        return [estimate["decision"] or ""] if self._options.max_error else []

    def _start_once(self) -> None:
        # Not before the first batch has run, so that a refused option leaves no half-written output.
        if not self._started:
            self._started = True
            self._start()

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _write(self, reply: Fields) -> None: ...


class TableWriter(Writer):
    """An image with several labels has a row for each."""

    def _start(self) -> None:
        columns: tuple[list[str], ...] = (
            ["file", *self._names],
            ["method", *self._options.methods],
            ["label", *self._manifest.classes, *[_NO_LABELS] * ("labels" in self._fields)],
        )
        if self._options.max_error:
            columns += (["decision"],)
        self._widths = [min(max(map(len, column)), _MAX_COLUMN) for column in columns]
        self._indices = {name: index for index, name in enumerate(self._manifest.classes)}
        members = "prediction set" if "prediction_set" in self._fields else ""
        self._row([column[0] for column in columns], "probability", "entropy", "novelty", members)

    def _write(self, reply: Fields) -> None:
        for estimate in _estimates(reply):
            novelty = "" if estimate["novelty"] is None else f"{estimate['novelty']:.2f}"
            labels = [estimate["label"]] if estimate["labels"] is None else estimate["labels"]
            found = [(label, _probability(estimate, self._indices[label])) for label in labels]
            for label, probability in found or [(_NO_LABELS, "")]:
                self._row(
                    [estimate["name"], estimate["method"], label, *self._decision(estimate)],
                    probability,
                    f"{estimate['entropy']:.3f}",
                    f"{novelty} unfamiliar" if estimate["unfamiliar"] else novelty,
                    ", ".join(estimate["prediction_set"] or []),
                )
            if estimate["review_reason"] and estimate["method"] == self._options.methods[-1]:
                print(f"  Check this one. {estimate['review_reason']}", file=self._stream)

    def _row(self, texts: list[str], probability: str, entropy: str, novelty: str, members: str) -> None:
        cells = [printable(text).ljust(width) for text, width in zip(texts, self._widths, strict=True)]
        print(
            "  ".join(
                [*cells, f"{probability:13}", f"{entropy:7}", f"{novelty:15}", printable(members)]
            ).rstrip(),
            file=self._stream,
        )


class JsonWriter(Writer):
    """The reply of `/predict`, and `errors` for the files that could not be read."""

    def _start(self) -> None:
        self._timings_ms: Counter[str] = Counter()
        self._separator = "\n"
        head = {
            "model": self._manifest.name,
            "version": str(self._manifest.version),
            "classes": self._manifest.classes,
        }
        print(json.dumps(head).removesuffix("}") + ', "predictions": [', end="", file=self._stream)

    def _write(self, reply: Fields) -> None:
        self._timings_ms.update(reply["timings_ms"])
        for prediction in reply["predictions"]:
            print(self._separator + json.dumps(prediction), end="", file=self._stream)
            self._separator = ",\n"

    def finish(self) -> None:
        super().finish()
        timings_ms = {method: round(ms, 3) for method, ms in self._timings_ms.items()}
        tail = {"options": self._options.used(), "timings_ms": timings_ms, "errors": self.errors}
        print("\n], " + json.dumps(tail).removeprefix("{"), file=self._stream)


class CsvWriter(Writer):
    """A row for each image and method. A file that could not be read has only its name and `error`."""

    _ANSWER = ("label", "labels", "class_index", "confidence")
    _DOUBT = ("entropy", "mutual_information", "novelty", "unfamiliar", "prediction_set")

    def _start(self) -> None:
        classes = self._manifest.classes
        self._per_class = [f"{field}:{name}" for field in ("probability", "variance") for name in classes]
        self._csv = csv.writer(self._stream, lineterminator="\n")
        self._columns = ["name", "method", *(f for f in (*self._ANSWER, *self._DOUBT) if f in self._fields)]
        headings = [*self._columns, *(["decision"] if self._options.max_error else []), *self._per_class]
        headings += [f"embedding:{k}" for k in range(self._features)] + ["review_reason"]
        self._csv.writerow([*map(spreadsheet_cell, headings), "error"])
        self._blanks = [""] * (len(headings) - 1)

    def _write(self, reply: Fields) -> None:
        count = len(self._manifest.classes)
        for estimate in _estimates(reply):
            per_class: list[float | None] = [None] * (2 * count)
            for place, k in enumerate(estimate["class_indices"] or range(count)):
                per_class[k] = estimate["probabilities"][place]
                per_class[count + k] = estimate["variances"] and estimate["variances"][place]
            self._csv.writerow(
                [
                    *(_cell(estimate[field]) for field in self._columns),
                    *self._decision(estimate),
                    *map(_number, per_class),
                    *map(_number, estimate["embedding"] or [None] * self._features),
                    _cell(estimate.get("review_reason")),
                    "",
                ]
            )

    def finish(self) -> None:
        super().finish()
        for error in self.errors:
            self._csv.writerow(
                [spreadsheet_cell(error["name"]), *self._blanks, spreadsheet_cell(error["error"])]
            )


WRITERS: dict[str, type[Writer]] = {"table": TableWriter, "json": JsonWriter, "csv": CsvWriter}


def _estimates(reply: Fields) -> Iterator[Fields]:
    for prediction in reply["predictions"]:
        yield prediction
        yield from (
            other for other in prediction["comparisons"].values() if other["method"] != prediction["method"]
        )


def _probability(estimate: Fields, index: int) -> str:
    """Empty for a class that `top_k` has left out of the lists."""
    listed = estimate["class_indices"] or range(len(estimate["probabilities"]))
    if index not in listed:
        return ""
    place, variances = listed.index(index), estimate["variances"]
    return f"{estimate['probabilities'][place]:.3f}" + (
        f" ± {variances[place] ** 0.5:.3f}" if variances else ""
    )


def _cell(value: str | list[str] | bool | float | None) -> str:
    if isinstance(value, str | list):
        return spreadsheet_cell(value if isinstance(value, str) else _joined(value))
    return str(value).lower() if isinstance(value, bool) else _number(value)


def _joined(names: Sequence[str]) -> str:
    """As a CSV record whose delimiter is `|`, with quotes only where it could not be read back without."""
    return "|".join('"' + n.replace('"', '""') + '"' if "|" in n or n.startswith('"') else n for n in names)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.7g}"
