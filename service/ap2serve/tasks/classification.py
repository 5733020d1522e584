"""One class for each image, from a softmax, with a set of classes that holds the true one."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import OptionError
from ap2serve.inference.conformal import class_limits, score_limits
from ap2serve.inference.options import DEFAULT_COVERAGE, Options
from ap2serve.inference.task import Columns, Floats, TensorMetadata, tensors_of
from ap2serve.tasks.decisions import ACCEPT, REVIEW, DecisionRule
from ap2serve.tasks.image_task import ImageManifest, ImageTask
from ap2serve.tasks.scores import PER_CLASS, PER_IMAGE, RANKING, Scores, ScoreTally, score_columns

_ANSWER = {"label": "BYTES", "class_index": "INT64", "confidence": "FP32"}


class Classification(ImageTask, name="classification"):
    def __init__(self, manifest: ImageManifest) -> None:
        super().__init__(manifest)
        self._class_limits = lru_cache(16)(partial(_class_limits, manifest))

    def info(self) -> dict[str, Any]:
        rules = self.manifest.calibration.decisions
        return super().info() | {"lowest_max_error": {m: rule.lowest_max_error for m, rule in rules.items()}}

    def output_tensors(self) -> list[TensorMetadata]:
        per_class = PER_CLASS | {"prediction_set": "BOOL"}
        return tensors_of(_ANSWER | PER_IMAGE) + tensors_of(per_class, len(self.manifest.classes))

    def check_options(self, options: Options) -> None:
        """A method in `compare` goes without the decision or the sets per class that it cannot offer."""
        super().check_options(options)
        if options.max_error is not None:
            self.decision_rule(options.method, options, options.max_error)
        if options.coverage_per_class:
            self._limits_per_class(options.method, options)
        elif options.coverage is not None:
            for method in options.methods:
                _set_limit(
                    self.manifest, method, options.coverage, options.calibration, options.input_variance
                )

    def tally(self) -> "SoftmaxTally":
        return SoftmaxTally()

    def columns(self, scores: Scores, method: str, options: Options) -> Columns:
        probabilities, shared = scores.probabilities, score_columns(scores, options.top_k)
        members = self.sets(probabilities, method, options)
        columns = {
            "class_index": probabilities.argmax(axis=1),
            "confidence": probabilities.max(axis=1),
            **shared,
            "prediction_set": members,
            "decision": self._decisions(scores, method, options),
            RANKING: None if members is None else shared[RANKING],
        }
        return {field: values for field, values in columns.items() if values is not None}

    def estimates(self, columns: Columns) -> Sequence[dict[str, Any]]:
        classes = self.manifest.classes
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        estimates = [dict(zip(columns, row, strict=True)) for row in rows]
        for estimate in estimates:
            estimate["label"] = classes[estimate["class_index"]]
            if (members := estimate.get("prediction_set")) is not None:
                estimate["prediction_set"] = [classes[k] for k in estimate.pop(RANKING) if members[k]]
        return estimates

    def tensors(self, columns: Columns) -> dict[str, NDArray[Any] | list[str]]:
        labels = [self.manifest.classes[k] for k in columns["class_index"].tolist()]
        return {"label": labels, **super().tensors(columns)}

    def sets(self, probabilities: Floats, method: str, options: Options) -> NDArray[np.bool_] | None:
        """Which classes are in each image's set, or None where the promise was not fitted."""
        if options.coverage_per_class:
            with suppress(OptionError):
                return class_scores(probabilities) <= self._limits_per_class(method, options)
            return None
        return prediction_sets(
            self.manifest,
            method,
            probabilities,
            coverage=options.coverage,
            calibration=options.calibration,
            input_variance=options.input_variance,
        )

    def _decisions(self, scores: Scores, method: str, options: Options) -> NDArray[np.str_] | None:
        if options.max_error is not None:
            with suppress(OptionError):
                rule = self.decision_rule(method, options, options.max_error)
                return np.where(rule.accepts(scores, options.max_error), ACCEPT, REVIEW)
        return None

    def decision_rule(self, method: str, options: Options, max_error: float) -> DecisionRule:
        rules = self.manifest.calibration.decisions
        reason = self._obstacle(rules, "decisions", method, options)
        if not reason and max_error >= rules[method].lowest_max_error:
            return rules[method]
        reason = reason or rules[method].shortfall(max_error)
        raise OptionError(
            f"{self.manifest.name} cannot keep a max_error of {max_error}. {reason}.",
            code="max_error_unavailable",
        )

    def _limits_per_class(self, method: str, options: Options) -> Floats:
        fitted = self.manifest.calibration.conformal_classes
        if reason := self._obstacle(fitted, "sets per class", method, options):
            raise OptionError(
                f"{self.manifest.name} cannot keep coverage_per_class. {reason}.", code="coverage_unavailable"
            )
        return self._class_limits(method, options.coverage or DEFAULT_COVERAGE)

    def _obstacle(self, fitted: Collection[str], things: str, method: str, options: Options) -> str | None:
        if not fitted:
            return f"Version {self.manifest.version} has no fit for {things}. Run `ap2 calibrate` on labelled images"
        if method not in fitted:
            return f"Its {things} are fitted for {' and '.join(fitted)}, not for {method}"
        if options.calibration != "full" or options.input_variance:
            return f"Its {things} are fitted for calibration=full with no input noise"
        return None


class SoftmaxTally(ScoreTally):
    def add(self, logits: Floats) -> None:
        shifted = logits - logits.max(2, keepdims=True)
        weights = np.exp(shifted)
        totals = weights.sum(2, keepdims=True)
        probabilities = weights / totals
        entropies = np.log(totals[..., 0]) - (probabilities * shifted).sum(2)
        self.count_samples(logits, probabilities, entropies)


def class_scores(probabilities: Floats) -> Floats:
    """A class's conformal score is 1 − its probability, or 0 for the likeliest, so that no set is empty."""
    scores = 1 - probabilities.astype(np.float64)
    scores[np.arange(len(scores)), probabilities.argmax(1)] = 0
    return scores


def prediction_sets(
    manifest: ImageManifest,
    method: str,
    probabilities: Floats,
    *,
    coverage: float | None = None,
    calibration: str = "full",
    input_variance: float = 0.0,
) -> NDArray[np.bool_] | None:
    """Which classes are in each image's set, or None where the promise was not fitted."""
    limit = _set_limit(manifest, method, coverage, calibration, input_variance)
    return None if limit is None else class_scores(probabilities) <= limit


def _class_limits(manifest: ImageManifest, method: str, coverage: float) -> Floats:
    fitted = manifest.calibration
    scores, labels = fitted.conformal_scores[method], fitted.conformal_classes[method]
    return np.array(class_limits(scores, labels, len(manifest.classes), coverage))


def _set_limit(
    manifest: ImageManifest, method: str, coverage: float | None, calibration: str, input_variance: float
) -> float | None:
    fitted = {name: [scores] for name, scores in manifest.calibration.conformal_scores.items() if scores}
    obstacle = None
    if not fitted:
        obstacle = f"{manifest.name} has no prediction sets. Run `ap2 calibrate` on labelled images"
    elif calibration != "full" or input_variance:
        obstacle = "Prediction sets are fitted for calibration=full with no input noise"
    limits = score_limits(
        fitted, method, coverage, promises="Prediction sets", examples="images", obstacle=obstacle
    )
    return limits[0] if limits else None
