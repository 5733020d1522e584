"""The gauges of accuracy without labels, over the latest images of all workers."""

import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from prometheus_client.core import GaugeMetricFamily

from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns
from ap2serve.promises.accuracy import (
    LEAST_ESTIMATED_IMAGES,
    AccuracyFit,
    Traffic,
    estimate_accuracy,
    fingerprints,
    why_no_estimate,
)
from ap2serve.serving.logs import log

_WINDOW_IMAGES = 1000
_STALE_AFTER_IMAGES = 10_000
_GAUGES = {
    "ap2_estimated_accuracy": "Accuracy on the last 1,000 distinct images, estimated without labels.",
    "ap2_baseline_accuracy": "Accuracy on undamaged images of the same classes as those.",
}


class Seen(NamedTuple):
    time: float
    answered: int  # the model's images in this worker by then
    version: int
    fit: AccuracyFit
    traffic: tuple[int, float, bool]  # a row of `Traffic`


Window = dict[Hashable, Seen]  # by fingerprint, so an image that comes again takes its own earlier place


class AccuracyWatch:
    """Follows all versions of a model together, and starts afresh when they change."""

    def __init__(self) -> None:
        self._fits: dict[str, dict[int, AccuracyFit | None]] = {}
        self._windows: defaultdict[str, OrderedDict[Hashable, Seen]] = defaultdict(OrderedDict)
        self._answered: defaultdict[str, int] = defaultdict(int)

    def set_models(self, models: Iterable[Model]) -> None:
        fits: dict[str, dict[int, AccuracyFit | None]] = {}
        for model in models:
            if "label" not in model.task.gives:
                continue
            name, version, fitted = model.name, model.version, model.task.manifest.calibration
            fits.setdefault(name, {})[version] = fitted.accuracy_estimate
            if not fitted.accuracy_estimate and version not in self._fits.get(name, {}):
                advice = why_no_estimate(fitted.unnoticed_damage)
                log(logging.INFO, "no accuracy estimate", model=name, version=version, advice=advice)
        for name, earlier in self._fits.items():
            if fits.get(name) != earlier:
                self._windows.pop(name, None)
        self._fits = fits

    def observe(self, model: Model, options: Options, columns: Columns, count: int) -> None:
        """Takes only answers of the kinds that the estimate was fitted to.

        The others still age the window, so that a frozen camera does not leave good figures behind.
        """
        self._answered[model.name] += count
        window, answered = self._windows[model.name], self._answered[model.name]
        fit = self._fits.get(model.name, {}).get(model.version)
        usual = fit.confidences.get(options.method) if fit else None
        if fit and usual and options.calibration == "full" and not options.input_variance:
            fields = (columns[field].tolist() for field in ("class_index", "confidence", "unfamiliar"))
            for key, k, confidence, unfamiliar in zip(fingerprints(columns), *fields, strict=True):
                traffic = k, usual[k] - confidence, unfamiliar
                window[key] = Seen(time.time(), answered, model.version, fit, traffic)
                window.move_to_end(key)
        stale = answered - _STALE_AFTER_IMAGES
        while window and (len(window) > _WINDOW_IMAGES or next(iter(window.values())).answered <= stale):
            window.popitem(last=False)

    def windows(self) -> dict[str, Window]:
        return {model: window.copy() for model, window in self._windows.copy().items()}


def gauges(windows: dict[str, Window]) -> list[GaugeMetricFamily]:
    """Each version is estimated by its own fit, and weighs as much as it has answered."""
    families = [GaugeMetricFamily(name, text, labels=["model"]) for name, text in _GAUGES.items()]
    for model, window in windows.items():
        latest, total = sorted(window.values(), key=attrgetter("time"))[-_WINDOW_IMAGES:], np.zeros(2)
        if len(latest) < LEAST_ESTIMATED_IMAGES:
            continue
        for version, fit in {seen.version: seen.fit for seen in latest}.items():
            own = [seen.traffic for seen in latest if seen.version == version]
            traffic = Traffic(*map(np.array, zip(*own, strict=True)))
            total += len(own) * np.array(estimate_accuracy(fit, traffic))
        for family, value in zip(families, total / len(latest), strict=True):
            family.add_metric([model], value)
    return families
