"""The gauges of accuracy without labels, over the latest images of all workers."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns
from ap2serve.promises.accuracy import (
    LEAST_ESTIMATED_IMAGES,
    Accuracy,
    AccuracyFit,
    Traffic,
    estimate_accuracy,
    fingerprints,
    why_no_estimate,
)
from ap2serve.serving.logs import log
from ap2serve.serving.readings import Recent, Row

GAUGES = {
    "ap2_estimated_accuracy": "Accuracy on the last 1,000 distinct images, estimated without labels.",
    "ap2_baseline_accuracy": "Accuracy on undamaged images of the same classes as those.",
}


class AccuracyWatch:
    """Follows all versions of a model together, and starts afresh when they change."""

    def __init__(self, recent: Callable[[str], Recent]) -> None:
        self._recent = recent
        self._fits: dict[str, dict[int, AccuracyFit | None]] = {}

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
                self._recent(name).clear()
        self._fits = fits

    def observe(self, model: Model, options: Options, columns: Columns, count: int) -> None:
        """Takes only answers of the kinds that the estimate was fitted to. The others still age the window."""
        fit, rows = self._fits.get(model.name, {}).get(model.version), []
        usual = fit.confidences.get(options.method) if fit else None
        if usual and options.calibration == "full" and not options.input_variance:
            fields = (columns[field].tolist() for field in ("class_index", "confidence", "unfamiliar"))
            rows = [
                (key, (model.version, fit, k, usual[k] - confidence, unfamiliar))
                for key, k, confidence, unfamiliar in zip(fingerprints(columns), *fields, strict=True)
            ]
        self._recent(model.name).observe(rows, count)


def summarise(rows: list[Row]) -> Accuracy | None:
    """Each version is estimated by its own fit, and weighs as much as it has answered."""
    if len(rows) < LEAST_ESTIMATED_IMAGES:
        return None
    total = np.zeros(2)
    for version, fit in {row[0]: row[1] for row in rows}.items():
        own = [row[2:] for row in rows if row[0] == version]
        total += len(own) * np.array(estimate_accuracy(fit, Traffic(*map(np.array, zip(*own, strict=True)))))
    return Accuracy(*(total / len(rows)).tolist())
