"""One class for each image, from a softmax, with a set of classes that holds the true one."""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.errors import OptionError
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE, class_limits, score_limits
from ap2serve.promises.decisions import ACCEPT, REVIEW, DecisionRule
from ap2serve.promises.scores import Floats, Scores
from ap2serve.tasks.image_task import ImageTask
from ap2serve.tasks.scores import PER_CLASS, PER_IMAGE, ScoreTally, score_columns


class SoftmaxTally(ScoreTally):
    def add(self, logits: Floats) -> None:
        shifted = logits - logits.max(2, keepdims=True)
        weights = np.exp(shifted)
        totals = weights.sum(2, keepdims=True)
        probabilities = weights / totals
        entropies = np.log(totals[..., 0]) - (probabilities * shifted).sum(2)
        self.count_samples(logits, probabilities, entropies)


class Classification(ImageTask, name="classification"):
    tally = SoftmaxTally
    takes = ImageTask.takes | {"coverage", "coverage_per_class", "max_error"}
    gives = ("label", "class_index", "confidence", *PER_IMAGE, *PER_CLASS, "prediction_set")

    def __init__(self, manifest: ImageManifest) -> None:
        super().__init__(manifest)
        self.info["lowest_max_error"] = {
            m: r.lowest_max_error for m, r in manifest.calibration.decisions.items()
        }
        self._labels = np.array(manifest.classes, object)
        self._class_limits = lru_cache(16)(self._fit_class_limits)

    def check_options(self, options: Options) -> None:
        """A method in `compare` goes without the decision or the sets per class that it cannot offer."""
        super().check_options(options)
        if options.max_error is not None:
            self.decision_rule(options.method, options, options.max_error)
        if options.coverage_per_class:
            self._limits_per_class(options.method, options)
        elif options.coverage is not None:
            for method in options.methods:
                self._limits(method, options)

    def columns(self, scores: Scores, method: Method, options: Options) -> Columns:
        best = scores.probabilities.argmax(axis=1)
        return score_columns(
            scores,
            method,
            options,
            label=self._labels[best],
            class_index=best,
            confidence=scores.probabilities.max(axis=1),
            prediction_set=self.sets(scores.probabilities, method, options),
            decision=self._decisions(scores, method, options),
        )

    def sets(self, probabilities: Floats, method: str, options: Options) -> NDArray[np.bool_] | None:
        """Which classes are in each image's set, or None where the promise was not fitted."""
        if options.coverage_per_class:
            with suppress(OptionError):
                return class_scores(probabilities) <= self._limits_per_class(method, options)
            return None
        limits = self._limits(method, options)
        return class_scores(probabilities) <= limits[0] if limits else None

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

    def _limits(self, method: str, options: Options) -> list[float] | None:
        fitted = {m: [scores] for m, scores in self.manifest.calibration.conformal_scores.items() if scores}
        obstacle = None
        if not fitted:
            obstacle = f"{self.manifest.name} has no prediction sets. Run `ap2 calibrate` on labelled images"
        elif options.calibration != "full" or options.input_variance:
            obstacle = "Prediction sets are fitted for calibration=full with no input noise"
        return score_limits(
            fitted, method, options.coverage, promises="Prediction sets", examples="images", obstacle=obstacle
        )

    def _limits_per_class(self, method: str, options: Options) -> Floats:
        fitted = self.manifest.calibration.conformal_classes
        if reason := self._obstacle(fitted, "sets per class", method, options):
            raise OptionError(
                f"{self.manifest.name} cannot keep coverage_per_class. {reason}.", code="coverage_unavailable"
            )
        return self._class_limits(method, options.coverage or DEFAULT_COVERAGE)

    def _fit_class_limits(self, method: str, coverage: float) -> Floats:
        fitted = self.manifest.calibration
        scores, labels = fitted.conformal_scores[method], fitted.conformal_classes[method]
        return np.array(class_limits(scores, labels, len(self.output_names), coverage))

    def _obstacle(self, fitted: Collection[str], things: str, method: str, options: Options) -> str | None:
        if not fitted:
            return f"Version {self.manifest.version} has no fit for {things}. Run `ap2 calibrate` on labelled images"
        if method not in fitted:
            return f"Its {things} are fitted for {' and '.join(fitted)}, not for {method}"
        if options.calibration != "full" or options.input_variance:
            return f"Its {things} are fitted for calibration=full with no input noise"
        return None


def class_scores(probabilities: Floats) -> Floats:
    """A class's conformal score is 1 − its probability, or 0 for the likeliest, so that no set is empty."""
    scores = 1 - probabilities.astype(np.float64)
    scores[np.arange(len(scores)), probabilities.argmax(1)] = 0
    return scores
