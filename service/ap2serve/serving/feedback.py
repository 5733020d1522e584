"""Earlier predictions with their true labels, counted against what they promised. Nothing is stored."""

import collections
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated, Literal

from prometheus_client import Counter
from pydantic import BaseModel, ConfigDict, Field

from ap2serve.errors import Ap2Error
from ap2serve.inference.model import Model
from ap2serve.inference.options import ClassRates
from ap2serve.promises.binomial import wilson_bound
from ap2serve.text import counted, quoted

# A model with more classes has them all counted together, under an empty `class` label.
MOST_LABELLED_CLASSES = 50
_UNLUCKY_BUNDLES = 0.02  # the share of sound ones whose sets miss more than is tolerated, in any series
_LEAST_TOLERANCE = 1.5  # times the allowed misses: real feedback is never quite a random sample


class FeedbackError(Ap2Error):
    """Feedback is malformed, or does not fit the model."""

    code = "invalid_feedback"


class _Given(BaseModel):
    """Other fields are passed over, so that a reply can be sent back whole."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class EarlierPrediction(_Given):
    label: str
    decision: Literal["accept", "review"] | None = None
    prediction_set: Annotated[list[str], Field(fail_fast=True)] | None = None


class EarlierOptions(_Given):
    max_error: float | None = Field(default=None, gt=0, lt=1)
    max_miss: ClassRates = None
    coverage: float | None = Field(default=None, gt=0, lt=1)
    coverage_per_class: bool = False


class Addressed(_Given):
    model: str | None = Field(None, description="Default: the only or default model.")
    version: int | None = Field(None, ge=1, description="It need not be in service any more.")


class Feedback(Addressed):
    options: EarlierOptions = Field(EarlierOptions(), description="As the reply gave them.")
    predictions: list[EarlierPrediction] = Field(min_length=1, fail_fast=True)
    labels: list[str | None] = Field(
        fail_fast=True, description="The true class of each prediction, or null if it is unknown."
    )


@dataclass
class Tally:
    images: int = 0
    errors: int = 0

    def add(self, wrong: bool) -> None:
        self.images += 1
        self.errors += wrong


# By what was checked, which is "label" or the name of a promise, and then by the true class.
Verdict = defaultdict[str, defaultdict[str, Tally]]


def total(by_class: dict[str, Tally]) -> Tally:
    tallies = by_class.values()
    return Tally(sum(tally.images for tally in tallies), sum(tally.errors for tally in tallies))


def require_classification(model: Model) -> None:
    if "label" not in model.task.gives:
        raise FeedbackError(f"{model.name} is a {model.manifest.task} model. Feedback is for classification.")


def judge(feedback: Feedback, model: Model) -> Verdict:
    options, classes = feedback.options, set(model.task.output_names)
    verdict: Verdict = defaultdict(lambda: defaultdict(Tally))
    if len(feedback.labels) != len(feedback.predictions):
        raise FeedbackError(
            f"The feedback has {counted(len(feedback.predictions), 'prediction')} and "
            f"{counted(len(feedback.labels), 'label')}. Give one label for each, or null."
        )
    max_miss = options.max_miss or {}
    promised = {"decision": options.max_error or max_miss, "prediction_set": options.coverage}
    for unknown in max_miss.keys() - classes:
        raise FeedbackError(f"{model.name} has no class {quoted(unknown)} for max_miss.")
    for index, (prediction, truth) in enumerate(zip(feedback.predictions, feedback.labels, strict=True)):
        members = prediction.prediction_set
        for name in (prediction.label, truth, *(members or ())):
            if name is not None and name not in classes:
                advice = "Give classes by name, as /models lists them."
                raise FeedbackError(f"{model.name} has no class {quoted(name)}. {advice}", index=index)
        for promise, option in (("decision", "max_error or max_miss"), ("prediction_set", "coverage")):
            if getattr(prediction, promise) is not None and not promised[promise]:
                advice = f"Send the reply's `options` too, or leave `{promise}` out."
                raise FeedbackError(
                    f"A {promise} cannot be judged without its {option}. {advice}", index=index
                )
        if truth is None:
            continue
        accepted, wrong = prediction.decision == "accept", prediction.label != truth
        verdict["label"][truth].add(wrong)
        if accepted:
            verdict["max_error"][truth].add(wrong)
        if prediction.decision and truth in max_miss:
            verdict["max_miss"][truth].add(accepted and wrong)
        if members is not None:
            verdict["coverage"][truth].add(truth not in members)
    return verdict


def tolerated_rates(model: Model, coverage: float, per_class: bool) -> dict[str, float]:
    """How often a sound bundle's sets may miss each class.

    Coverage is promised on average over calibrations. One bundle strays further, the fewer images set its limit.
    """
    manifest, allowed = model.task.manifest, 1 - coverage
    if per_class:
        counts = collections.Counter(next(iter(manifest.calibration.conformal_classes.values()), []))
        series = len(set(_class_labels(model).values()))
    else:
        images = min(map(len, manifest.calibration.conformal_scores.values()), default=0)
        counts, series = collections.Counter(dict.fromkeys(range(len(manifest.classes)), images)), 1
    z = NormalDist().inv_cdf(1 - _UNLUCKY_BUNDLES / series)
    return {
        name: max(_LEAST_TOLERANCE * allowed, wilson_bound(allowed, counts[k], z) if counts[k] else 0)
        for k, name in enumerate(manifest.classes)
    }


def _class_labels(model: Model) -> dict[str, str]:
    classes = model.task.output_names
    return {name: name if len(classes) <= MOST_LABELLED_CLASSES else "" for name in classes}


class FeedbackMetrics:
    """The misses that each promise allows are summed too, so that no label has to carry a client's rate."""

    def __init__(self, counter: Callable[..., Callable[..., Counter]]) -> None:
        by_class, by_promise = ("model", "class"), ("model", "promise", "class")
        self._images = counter("ap2_feedback_images", "Predictions with a true label.", *by_class)
        self._errors = counter("ap2_feedback_errors", "Those whose label was wrong.", *by_class)
        self._checks = counter(
            "ap2_promise_checks", "Decisions and sets that a true label checked.", *by_promise
        )
        self._misses = counter("ap2_promise_misses", "Those that missed the true class.", *by_promise)
        self._allowed = counter(
            "ap2_promise_allowed_misses", "The misses that were allowed for.", *by_promise
        )
        self._tolerated = counter(
            "ap2_promise_tolerated_misses", "The most that a sound bundle would average.", *by_promise
        )

    def start(self, model: Model) -> None:
        """Series begin at zero, or the first feedback would not count in a rate."""
        if "label" not in model.task.gives:
            return
        for label in set(_class_labels(model).values()):
            self._count_labels((model.name, label), Tally())
            for series in (
                ("max_error", ""),
                ("coverage", ""),
                ("coverage_per_class", label),
                ("max_miss", label),
            ):
                self._count_promise((model.name, *series), Tally(), 0)

    def count(self, model: Model, verdict: Verdict, options: EarlierOptions) -> None:
        labels = _class_labels(model)
        for truth, tally in verdict["label"].items():
            self._count_labels((model.name, labels[truth]), tally)
        for truth, tally in verdict["max_miss"].items():
            self._count_promise(
                (model.name, "max_miss", labels[truth]), tally, (options.max_miss or {})[truth]
            )
        if options.max_error:
            self._count_promise((model.name, "max_error", ""), total(verdict["max_error"]), options.max_error)
        if options.coverage:
            tolerated = tolerated_rates(model, options.coverage, options.coverage_per_class)
            for truth, tally in verdict["coverage"].items():
                series = (
                    ("coverage_per_class", labels[truth]) if options.coverage_per_class else ("coverage", "")
                )
                self._count_promise((model.name, *series), tally, 1 - options.coverage, tolerated[truth])

    def _count_labels(self, series: tuple[str, ...], tally: Tally) -> None:
        self._images(*series).inc(tally.images)
        self._errors(*series).inc(tally.errors)

    def _count_promise(
        self, series: tuple[str, ...], tally: Tally, rate: float, tolerated: float = 0
    ) -> None:
        """Without `tolerated`, the rate is already a bound for this very bundle."""
        self._checks(*series).inc(tally.images)
        self._misses(*series).inc(tally.errors)
        self._allowed(*series).inc(tally.images * rate)
        self._tolerated(*series).inc(tally.images * (tolerated or rate))
