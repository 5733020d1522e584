"""One class for each image, from a softmax, with a set of classes that holds the true one."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.errors import OptionError
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns
from ap2serve.methods import Method
from ap2serve.promises.binomial import RISK
from ap2serve.promises.conformal import DEFAULT_COVERAGE, by_class, class_limits, class_scores, score_limits
from ap2serve.promises.decisions import ACCEPT, REVIEW
from ap2serve.promises.misses import MissRule, items_for, lowest_max_miss, miss_limit, with_max_error
from ap2serve.promises.scores import Floats, Scores
from ap2serve.tasks.image_task import ImageTask
from ap2serve.tasks.scores import PER_CLASS, PER_IMAGE, score_columns, tally_scores
from ap2serve.text import counted, quoted


def _softmax_and_entropy(logits: Floats) -> tuple[Floats, Floats]:
    shifted = logits - logits.max(2, keepdims=True)
    weights = np.exp(shifted)
    totals = weights.sum(2, keepdims=True)
    probabilities = weights / totals
    return probabilities, np.log(totals[..., 0]) - (probabilities * shifted).sum(2)


class Classification(ImageTask, name="classification"):
    takes = ImageTask.takes | {"coverage", "coverage_per_class", "max_error", "max_miss"}
    gives = ("label", "class_index", "confidence", *PER_IMAGE, *PER_CLASS, "prediction_set")

    def __init__(self, manifest: ImageManifest) -> None:
        super().__init__(manifest)
        self.info["lowest_max_error"] = {
            m: r.lowest_max_error for m, r in manifest.calibration.decisions.items()
        }
        fitted, classes = manifest.calibration, manifest.classes
        self._class_scores = {
            method: dict(
                zip(classes, by_class(fitted.conformal_scores[method], labels, len(classes)), strict=True)
            )
            for method, labels in fitted.conformal_classes.items()
        }
        self.class_items = {name: len(own) for name, own in self._class_scores.get(Method.AP2, {}).items()}
        self.info["lowest_max_miss"] = {name: lowest_max_miss(n) for name, n in self.class_items.items() if n}
        self._labels = np.array(manifest.classes, object)
        self._class_limits = lru_cache(16)(self._fit_class_limits)
        self._miss_rule = lru_cache(64)(self._certify_misses)

    def check_options(self, options: Options) -> None:
        """A method in `compare` goes without the decision or the sets per class that it cannot offer."""
        super().check_options(options)
        if options.decides:
            self.acceptance(options.method, options)
        if options.coverage_per_class:
            self._limits_per_class(options.method, options)
        elif options.coverage is not None:
            for method in options.methods:
                self._limits(method, options)

    def tally(self, samples: Iterable[Floats]) -> Columns:
        return tally_scores(samples, _softmax_and_entropy)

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
        if options.decides:
            with suppress(OptionError):
                return np.where(self.acceptance(method, options)(scores), ACCEPT, REVIEW)
        return None

    def acceptance(self, method: str, options: Options) -> Callable[[Scores], NDArray[np.bool_]]:
        """The rule that keeps all of the request's promises, which says of each image whether it is accepted."""
        rules, max_error = self.manifest.calibration.decisions, options.max_error
        if options.max_miss:
            if reason := self._obstacle(self._class_scores, "miss rates", method, options):
                raise self._unkept("a max_miss", reason)
            return self._miss_rule(method, tuple(options.max_miss.items()), max_error).accepts
        assert max_error is not None
        reason = self._obstacle(rules, "decisions", method, options)
        if not reason and max_error >= rules[method].lowest_max_error:
            return partial(rules[method].accepts, max_error=max_error)
        reason = reason or rules[method].shortfall(max_error)
        raise self._unkept(f"a max_error of {max_error}", reason, code="max_error_unavailable")

    def _certify_misses(
        self, method: str, max_miss: tuple[tuple[str, float], ...], max_error: float | None
    ) -> MissRule:
        risk = RISK / (len(max_miss) + (max_error is not None))  # the promises share it
        limits = {}
        for name, rate in max_miss:
            if (own := self._class_scores[method].get(name)) is None:
                advice = "Give classes by name, as /models lists them."
                raise OptionError(f"{self.manifest.name} has no class {quoted(name)} for max_miss. {advice}")
            if (limit := miss_limit(own, rate, risk)) is None:
                reason = self._too_few(len(own), items_for(rate, risk), risk)
                raise self._unkept(f"a max_miss of {rate} for {quoted(name)}", reason)
            limits[self.output_names.index(name)] = limit
        if max_error is None:
            return MissRule(limits)
        rule = self.manifest.calibration.decisions.get(method)
        if rule is None or rule.trials is None:
            reason = (
                f"Version {self.manifest.version} has no fit for that. Run `ap2 calibrate` on labelled images"
            )
            raise self._unkept("a max_miss and a max_error together", reason)
        if combined := with_max_error(limits, rule, max_error, risk):
            return combined
        reason = (
            "The answers that are left are too few, or too often wrong. Raise a rate, or calibrate on more"
        )
        raise self._unkept(f"a max_error of {max_error} with that max_miss", reason, "max_error_unavailable")

    def _too_few(self, items: int, needed: int, risk: float) -> str:
        shared = " along with the request's other promises" if risk < RISK else ""
        lowest = f"{lowest_max_miss(items, risk):g} at the lowest{shared}" if items else "no rate"
        reason = f"It was checked on {counted(items, 'item')} of that class, enough for {lowest}"
        reason += f". It would take {needed:,}"
        if (growth := self.items_per_trial) > 1:
            reason += f", or about {math.ceil(needed * growth):,} in the calibration data"
        return reason

    @property
    def items_per_trial(self) -> float:
        """How many items calibration had for each one that the promises were checked on."""
        rule = self.manifest.calibration.decisions.get(Method.AP2)
        return rule.images / max(sum(self.class_items.values()), 1) if rule else 1

    def _unkept(self, promise: str, reason: str, code: str = "max_miss_unavailable") -> OptionError:
        return OptionError(f"{self.manifest.name} cannot keep {promise}. {reason}.", code=code)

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
        if reason := self._obstacle(self._class_scores, "sets per class", method, options):
            raise self._unkept("coverage_per_class", reason, "coverage_unavailable")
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
