"""Earlier predictions with their true labels, counted against what they promised. Nothing is stored."""

import collections
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Annotated, Literal

from prometheus_client import Counter
from pydantic import BaseModel, ConfigDict, Field

from ap2serve.errors import Ap2Error
from ap2serve.inference.model import Model
from ap2serve.inference.options import ClassRates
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


@dataclass
class Verdict:
    """By the `class` label of the metrics."""

    labels: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    sets: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    accepted: Tally = field(default_factory=Tally)
    missed: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))  # by the class's name
    tolerated: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # misses of sets


def total(tallies: Iterable[Tally]) -> Tally:
    listed = list(tallies)
    return Tally(sum(tally.images for tally in listed), sum(tally.errors for tally in listed))


def require_classification(model: Model) -> None:
    if "label" not in model.task.gives:
        raise FeedbackError(f"{model.name} is a {model.manifest.task} model. Feedback is for classification.")


def judge(feedback: Feedback, model: Model) -> Verdict:
    options, verdict, series = feedback.options, Verdict(), _class_labels(model)
    if len(feedback.labels) != len(feedback.predictions):
        raise FeedbackError(
            f"The feedback has {counted(len(feedback.predictions), 'prediction')} and "
            f"{counted(len(feedback.labels), 'label')}. Give one label for each, or null."
        )
    tolerated, max_miss = _tolerated_rates(model, options), options.max_miss or {}
    promised = {"decision": options.max_error or max_miss, "prediction_set": options.coverage}
    for unknown in max_miss.keys() - series.keys():
        raise FeedbackError(f"{model.name} has no class {quoted(unknown)} for max_miss.")
    for index, (prediction, truth) in enumerate(zip(feedback.predictions, feedback.labels, strict=True)):
        members = prediction.prediction_set
        for name in (prediction.label, truth, *(members or ())):
            if name is not None and name not in series:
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
        verdict.labels[series[truth]].add(prediction.label != truth)
        if prediction.decision == "accept":
            verdict.accepted.add(prediction.label != truth)
        if prediction.decision and truth in max_miss:
            verdict.missed[truth].add(prediction.decision == "accept" and prediction.label != truth)
        if members is not None:
            label = series[truth] if options.coverage_per_class else ""
            verdict.sets[label].add(truth not in members)
            verdict.tolerated[label] += tolerated[truth]
    return verdict


def _tolerated_rates(model: Model, options: EarlierOptions) -> dict[str, float]:
    """How often a sound bundle's sets may miss each class.

    Coverage is promised on average over calibrations. One bundle strays further, the fewer images set its limit.
    """
    if options.coverage is None:
        return {}
    manifest, allowed = model.task.manifest, 1 - options.coverage
    if options.coverage_per_class:
        counts = collections.Counter(next(iter(manifest.calibration.conformal_classes.values()), []))
        series = len(set(_class_labels(model).values()))
    else:
        images = min(map(len, manifest.calibration.conformal_scores.values()), default=0)
        counts, series = collections.Counter(dict.fromkeys(range(len(manifest.classes)), images)), 1
    z = NormalDist().inv_cdf(1 - _UNLUCKY_BUNDLES / series)
    return {
        name: max(_LEAST_TOLERANCE * allowed, _wilson_bound(allowed, counts[k], z) if counts[k] else 0)
        for k, name in enumerate(manifest.classes)
    }


def _wilson_bound(rate: float, trials: int, z: float) -> float:
    events = rate * trials
    return (events + z**2 / 2 + z * math.sqrt(events * (1 - rate) + z**2 / 4)) / (trials + z**2)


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
        for promise in ("max_error", "coverage"):
            self._count_promise((model.name, promise, ""), Tally(), 0, 0)
        for label in set(_class_labels(model).values()):
            for promise in ("coverage_per_class", "max_miss"):
                self._count_promise((model.name, promise, label), Tally(), 0, 0)
            self._count_labels((model.name, label), Tally())

    def count(self, model: str, verdict: Verdict, options: EarlierOptions) -> None:
        for name, tally in verdict.missed.items():
            allowed = tally.images * (options.max_miss or {})[name]
            self._count_promise(
                (model, "max_miss", name if name in verdict.labels else ""), tally, allowed, allowed
            )
        for label, tally in verdict.labels.items():
            self._count_labels((model, label), tally)
        if options.max_error:
            allowed = verdict.accepted.images * options.max_error  # already a bound for this very bundle
            self._count_promise((model, "max_error", ""), verdict.accepted, allowed, allowed)
        if options.coverage:
            promise = "coverage_per_class" if options.coverage_per_class else "coverage"
            for label, tally in verdict.sets.items():
                allowed = tally.images * (1 - options.coverage)
                self._count_promise((model, promise, label), tally, allowed, verdict.tolerated[label])

    def _count_labels(self, series: tuple[str, str], tally: Tally) -> None:
        self._images(*series).inc(tally.images)
        self._errors(*series).inc(tally.errors)

    def _count_promise(
        self, series: tuple[str, str, str], tally: Tally, allowed: float, tolerated: float
    ) -> None:
        self._checks(*series).inc(tally.images)
        self._misses(*series).inc(tally.errors)
        self._allowed(*series).inc(allowed)
        self._tolerated(*series).inc(tolerated)
