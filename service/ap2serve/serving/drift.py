"""The gauges of accuracy without labels, over the latest images of all workers."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.inference.task import Columns
from ap2serve.serving.logs import log
from ap2serve.serving.readings import Recent, Row
from ap2serve.tasks.accuracy import Accuracy, AccuracyFit, Seen, estimate_accuracy

GAUGES = {
    "ap2_estimated_accuracy": "Accuracy on about the last 1,000 images, estimated without labels.",
    "ap2_baseline_accuracy": "Accuracy on undamaged images of the same classes as those.",
}


class AccuracyWatch:
    """Follows each model's highest version, and starts afresh when that changes."""

    def __init__(self, recent: Callable[[str], Recent]) -> None:
        self._recent = recent
        self._fits: dict[str, tuple[int, AccuracyFit | None]] = {}

    def set_models(self, models: Iterable[Model]) -> None:
        highest = {model.name: model for model in sorted(models, key=lambda model: model.version)}
        fits = {
            name: (model.version, model.task.manifest.calibration.accuracy_estimate)
            for name, model in highest.items()
            if "label" in model.task.gives
        }
        for name, (version, fit) in fits.items():
            if not fit and self._fits.get(name) != (version, None):
                advice = "Run `ap2 calibrate` on labelled images to get one."
                log(logging.INFO, "no accuracy estimate", model=name, version=version, advice=advice)
        for name, earlier in self._fits.items():
            if fits.get(name) != earlier:
                self._recent(name).rows.clear()
        self._fits = fits

    def observe(self, model: Model, options: Options, columns: Columns) -> None:
        """Takes only answers of the kinds that the estimate was fitted to."""
        version, fit = self._fits.get(model.name, (None, None))
        if not fit or version != model.version or options.calibration != "full" or options.input_variance:
            return
        if usual := fit.confidences.get(options.method):
            fields = (columns[field].tolist() for field in ("class_index", "confidence", "unfamiliar"))
            self._recent(model.name).observe(
                (version, fit, k, usual[k] - confidence, unfamiliar)
                for k, confidence, unfamiliar in zip(*fields, strict=True)
            )


def summarise(rows: list[Row]) -> Accuracy | None:
    """The newest row's version counts: workers take up a new one at different times."""
    version, fit = rows[-1][:2]
    columns = zip(*(row[2:] for row in rows if row[0] == version), strict=True)
    return estimate_accuracy(fit, Seen(*map(np.array, columns)))
