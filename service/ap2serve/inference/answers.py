"""From input tensors to the fields of a reply. The server and `Predictor` both go through here."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.conformal import DEFAULT_COVERAGE, prediction_sets
from ap2serve.errors import ImageError
from ap2serve.format.manifest import Manifest
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.replies import Estimate
from ap2serve.scores import UNFAMILIAR_ABOVE, Scores, family

Columns = dict[str, NDArray[Any]]  # field -> a row for each image; a field that would be null is absent

RANKING = "ranking"  # a column that is no field: the classes, likeliest first, to put a set in order
_NULLS = dict.fromkeys(Estimate.model_fields)


@dataclass(frozen=True, slots=True)
class Answers:
    columns: dict[str, Columns]  # by method
    timings_ms: dict[str, float]

    @property
    def size_bytes(self) -> int:
        return sum(values.nbytes for columns in self.columns.values() for values in columns.values())

    def rows(self, start: int, stop: int) -> "Answers":
        columns = {m: {f: rows[start:stop] for f, rows in c.items()} for m, c in self.columns.items()}
        return Answers(columns, self.timings_ms)

    @staticmethod
    def joined(parts: Sequence["Answers"]) -> "Answers":
        if len(parts) == 1:
            return parts[0]
        columns = {
            method: {field: np.concatenate([p.columns[method][field] for p in parts]) for field in fields}
            for method, fields in parts[0].columns.items()
        }
        return Answers(columns, {method: sum(p.timings_ms[method] for p in parts) for method in columns})


def check_options(manifest: Manifest, options: Options) -> None:
    """Refuses a coverage that cannot be kept, before any time goes into the request."""
    if options.coverage is not None:
        uniform = np.full((1, len(manifest.classes)), 1 / len(manifest.classes), np.float32)
        for method in options.methods:
            _sets(manifest, method, uniform, options)


def answer(
    model: Model, inputs: NDArray[np.float32], options: Options, cancelled: Callable[[], bool] | None = None
) -> Answers:
    """Runs every method in `options` on one batch."""
    scores, timings_ms = {}, {}
    for method in options.methods:
        _warm_up(model, inputs, method, options)
        start = time.perf_counter()
        scores[method] = model.runtime.run(
            inputs,
            method,
            calibration=options.calibration,
            input_variance=options.input_variance,
            seed=options.seed or 0,
            cancelled=cancelled,
        )
        timings_ms[method] = (time.perf_counter() - start) * 1000
    novelty = next((s.novelty for s in scores.values() if s.novelty is not None), None)
    if novelty is None:
        novelty = model.runtime.novelty(inputs)
    return Answers(
        {m: _columns(model.manifest, m, s, novelty, options) for m, s in scores.items()}, timings_ms
    )


def reply_fields(model: Model, names: Sequence[str], answers: Answers, options: Options) -> dict[str, Any]:
    """A `Reply` as plain values, which the server can write out without validating them."""
    classes = model.manifest.classes
    estimates = {m: _estimates(classes, names, m, columns) for m, columns in answers.columns.items()}
    predictions = [
        {**estimate, "comparisons": {method: estimates[method][i] for method in options.compare}}
        for i, estimate in enumerate(estimates[options.method])
    ]
    return {
        "model": model.name,
        "version": str(model.version),
        "classes": classes,
        "predictions": predictions,
        "options": used_options(options),
        "timings_ms": {method: round(ms, 3) for method, ms in answers.timings_ms.items()},
    }


def used_options(options: Options) -> dict[str, Any]:
    return {
        "calibration": options.calibration,
        "coverage": options.coverage or DEFAULT_COVERAGE,
        "input_variance": options.input_variance,
        "seed": options.seed,
    }


def _warm_up(model: Model, inputs: NDArray[np.float32], method: str, options: Options) -> None:
    """The runtime loads its rarer graphs at their first use, which must not count as a method's time."""
    kind = (family(method), options.calibration, options.input_variance > 0)
    if (options.calibration == "none" or options.input_variance) and kind not in model.warm:
        cheapest = "mc-1" if family(method) == "mc" else method
        model.runtime.run(
            inputs[:1], cheapest, calibration=options.calibration, input_variance=options.input_variance
        )
        model.warm.add(kind)


def _sets(
    manifest: Manifest, method: str, probabilities: NDArray[Any], options: Options
) -> NDArray[Any] | None:
    return prediction_sets(
        manifest,
        method,
        probabilities,
        coverage=options.coverage,
        calibration=options.calibration,
        input_variance=options.input_variance,
    )


def _columns(
    manifest: Manifest, method: str, scores: Scores, novelty: NDArray[Any] | None, options: Options
) -> Columns:
    per_class = {
        "probabilities": scores.probabilities,
        "variances": scores.variances,
        "logit_means": scores.logit_means,
        "logit_variances": scores.logit_variances,
    }
    lists: Columns = {field: values for field, values in per_class.items() if values is not None}
    if not all(np.isfinite(values).all() for values in lists.values()):
        raise ImageError("The model overflows on this input. Check its scale.", code="invalid_input")
    if options.top_k is not None:
        likeliest = np.argsort(-scores.probabilities, axis=1, kind="stable")[:, : options.top_k]
        lists = {field: np.take_along_axis(values, likeliest, axis=1) for field, values in lists.items()}
        lists["class_indices"] = likeliest
    columns = {
        "class_index": scores.probabilities.argmax(axis=1),
        "confidence": scores.probabilities.max(axis=1),
        **lists,
        "entropy": scores.entropy,
        "mutual_information": scores.mutual_information,
        "prediction_set": _sets(manifest, method, scores.probabilities, options),
        "novelty": novelty,
        "unfamiliar": None if novelty is None else novelty > UNFAMILIAR_ABOVE,
    }
    present = {field: values for field, values in columns.items() if values is not None}
    if "prediction_set" in present:
        present[RANKING] = np.argsort(-scores.probabilities, axis=1, kind="stable")
    return present


def _estimates(
    classes: list[str], names: Sequence[str], method: str, columns: Columns
) -> list[dict[str, Any]]:
    estimates = []
    for name, *row in zip(names, *(values.tolist() for values in columns.values()), strict=True):
        estimate: dict[str, Any] = {**_NULLS, "name": name, "method": method}
        estimate.update(zip(columns, row, strict=True))
        estimate["label"] = classes[estimate["class_index"]]
        if (members := estimate["prediction_set"]) is not None:
            estimate["prediction_set"] = [classes[k] for k in estimate.pop(RANKING) if members[k]]
        estimates.append(estimate)
    return estimates
