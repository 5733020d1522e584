"""Prometheus metrics. No label takes a value that a client chose."""

import functools
import time
from collections.abc import Callable, Collection

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.methods import Method
from ap2serve.promises.decisions import ACCEPT, REVIEW
from ap2serve.review.records import ModelStatus
from ap2serve.serving.drift import AccuracyWatch
from ap2serve.serving.feedback import FeedbackMetrics
from ap2serve.serving.readings import Reading

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_SET_SIZES = (1, 2, 3, 5, 10, 30, 100)
_NATS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5)
_STORE_GAUGES = {
    "ap2_store_up": "1 if the store can be read and written.",
    "ap2_store_images": "Stored images: each an unlabelled audit, an unlabelled review, or labelled.",
    "ap2_audit_wait_seconds": "The age of the oldest audit that has no label.",
    "ap2_acceptance_stopped": "1 for a version that audits have stopped.",
    "ap2_audit_labels": "The labelled audits behind a rate.",
    "ap2_audit_rate": "A rate among audits, the ends of its 95% interval, and what was promised.",
}

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    """Labelled metrics are functions of their label values, cached: `labels()` costs more than observing."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Callable[..., Counter]:
            return functools.cache(Counter(name, text, labels, registry=registry).labels)

        def histogram(
            name: str, text: str, buckets: tuple[float, ...], *labels: str
        ) -> Callable[..., Histogram]:
            return functools.cache(Histogram(name, text, labels, buckets=buckets, registry=registry).labels)

        gauge = functools.partial(Gauge, registry=registry)
        by = ("model", "method")
        self.requests = counter("ap2_requests", "HTTP requests.", "route", "status")
        self.errors = counter("ap2_errors", "Error replies, by their code.", "code")
        self.request_seconds = histogram("ap2_request_seconds", "From headers to reply.", _SECONDS, *by)
        self.decode_seconds = histogram(
            "ap2_decode_seconds", "Decoding a request's images.", _SECONDS, "model"
        )
        self.queue_seconds = histogram("ap2_queue_seconds", "Waiting for a batch.", _SECONDS, *by)
        self.run_seconds = histogram("ap2_run_seconds", "One method on one batch.", _SECONDS, *by)
        self.batch_size = histogram("ap2_batch_size", "Images in a batch.", _SIZES, *by)
        self.queue_depth = gauge("ap2_queue_depth", "Requests admitted and not yet answered.")
        self.queue_capacity = gauge("ap2_queue_capacity", "The most that queue depth can be.")
        self.refused_bundles = gauge("ap2_refused_bundles", "Bundles in the folder that could not be loaded.")
        about = ("model", "version", "device", "provider", "kernels")
        self._info = gauge("ap2_model_info", "1 for a model in service.", about)
        self._images = counter("ap2_images", "Images or rows answered.", "model")
        self._unfamiliar = counter("ap2_unfamiliar_images", "Images flagged as unfamiliar.", "model")
        self._entropy = histogram("ap2_entropy_nats", "Entropy of each answer.", _NATS, "model")
        self._set_size = histogram("ap2_prediction_set_size", "Classes in each set.", _SET_SIZES, "model")
        self._decisions = counter("ap2_decisions", "Images accepted, or sent to review.", "model", "decision")
        self.store_dropped = counter("ap2_store_dropped_images", "Unlabelled images that were lost.", "cause")
        self.feedback = FeedbackMetrics(counter)
        self._accuracy = AccuracyWatch()
        self._in_service: set[tuple[object, ...]] = set()
        # Series that alerts take rates of start at zero, or their first event would not count.
        for code in ("overloaded", "deadline_exceeded", "internal_error", "gpu_out_of_memory"):
            self.errors(code)

    def set_models(self, models: Collection[Model]) -> None:
        self._accuracy.set_models(models)
        now: set[tuple[object, ...]] = set()
        for model in models:
            device = model.runtime.device
            now.add((model.name, model.version, device.name, device.provider, model.runtime.kernels))
            self._images(model.name)
            self._unfamiliar(model.name)
            for decision in (ACCEPT, REVIEW):
                self._decisions(model.name, decision)
            self.feedback.start(model)
        for labels in now | self._in_service:
            self._info.labels(*labels).set(labels in now)
        self._in_service = now

    def observe_request(self, model: Model, options: Options, answers: Answers, started: float) -> None:
        name, columns = model.name, answers.columns[options.method]
        count, method = len(next(iter(columns.values()))), Method.MC if options.samples else options.method
        self.request_seconds(name, method).observe(time.perf_counter() - started)
        self._images(name).inc(count)
        self._accuracy.observe(model, options, columns, count)
        if "entropy" in columns:
            for entropy in columns["entropy"].tolist():
                self._entropy(name).observe(entropy)
        if "unfamiliar" in columns and (flagged := columns["unfamiliar"].tolist().count(True)):
            self._unfamiliar(name).inc(flagged)
        if "decision" in columns:
            accepted = columns["decision"].tolist().count(ACCEPT)
            self._decisions(name, ACCEPT).inc(accepted)
            self._decisions(name, REVIEW).inc(count - accepted)
        if "prediction_set" in columns:
            for size in columns["prediction_set"].sum(axis=1).tolist():
                self._set_size(name).observe(size)

    def reading(self) -> Reading:
        return Reading(list(self._registry.collect()), self._accuracy.windows())


def store_gauges(statuses: list[ModelStatus], is_up: bool) -> list[Metric]:
    """All workers see one store, so the one that is scraped reads these."""
    gauges = {name: Metric(name, text, "gauge") for name, text in _STORE_GAUGES.items()}

    def put(name: str, value: float, **labels: str) -> None:
        gauges[name].add_sample(name, labels, value)

    put("ap2_store_up", is_up)
    for status in statuses:
        put("ap2_store_images", status.waiting_audits, model=status.model, state="audit")
        put("ap2_store_images", status.waiting_reviews, model=status.model, state="review")
        put("ap2_store_images", status.labelled, model=status.model, state="labelled")
        put("ap2_audit_wait_seconds", status.audit_wait_s, model=status.model)
        for version in status.versions:
            named = {"model": status.model, "version": version.version}
            put("ap2_acceptance_stopped", bool(version.stopped), **named)
            # Where clients ask for several rates, the one with the most audits stands.
            rates = sorted(version.rates, key=lambda rate: rate.audits)
            for rate in {(rate.measure, rate.class_name): rate for rate in rates}.values():
                labels = named | {"measure": rate.measure, "class": rate.class_name}
                put("ap2_audit_labels", rate.audits, **labels)
                for value in ("rate", "low", "high", "promised")[: 4 if rate.promised else 3]:
                    put("ap2_audit_rate", getattr(rate, value), **labels | {"of": value})
    return list(gauges.values())
