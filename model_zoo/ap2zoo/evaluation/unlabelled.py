"""`ap2 evaluate` on images with no labels."""

from collections.abc import Sequence

import numpy as np

from ap2serve.errors import DataError, OptionError
from ap2serve.promises.accuracy import (
    LEAST_ESTIMATED_IMAGES,
    estimate_accuracy,
    fingerprints,
    traffic_of,
    why_no_estimate,
)
from ap2serve.promises.scores import UNFAMILIAR_ABOVE
from ap2serve.tasks.classification import Classification
from ap2serve.text import counted
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.scoring import ImageRuntime, score
from ap2zoo.evaluation.tables import Fields, Measures, Table, cells, headings

_MEASURES: Measures = {
    "estimated_accuracy": ("estimated accuracy", ".1%"),
    "baseline_accuracy": ("if undamaged", ".1%"),
    "mean_confidence": ("mean confidence", ".1%"),
    "unfamiliar": ("unfamiliar", ".1%"),
}
_LEGEND = (
    "The images have no labels, so accuracy is estimated from the model's confidence and the mix of its "
    "predictions. The estimate misses mistakes that are made with the usual confidence."
)


def estimates_table(report: Fields) -> Table:
    rows = [[method, *cells(_MEASURES, found)] for method, found in report["methods"].items()]
    title = f"Estimated on {report['images']} images without labels"
    return Table(title, [["method", *headings(_MEASURES)], *rows], _LEGEND)


def estimates(runtime: ImageRuntime, data: Pixels, source: str, variants: Sequence[Variant]) -> Fields:
    manifest, unlabelled = runtime.manifest, f"The images in {source} have no labels"
    if not isinstance(runtime.task, Classification):
        raise DataError(
            f"{unlabelled}, and a multi-label model cannot estimate its accuracy without them. Give a label file."
        )
    if (fit := manifest.calibration.accuracy_estimate) is None:
        raise DataError(
            f"{unlabelled}, and {manifest.name} cannot estimate its accuracy without them. "
            f"{why_no_estimate(manifest.calibration.unnoticed_damage)} Class folders or a label file give labels."
        )
    if others := [str(variant) for variant in variants if str(variant) not in fit.confidences]:
        raise OptionError(f"{unlabelled}, so {others[0]} cannot be measured. Give --methods ap1,ap2.")
    found = {}
    for method, _ in variants:
        scores = score(runtime, data, method)
        rows = list({key: row for row, key in enumerate(fingerprints(vars(scores)))}.values())
        if len(rows) < LEAST_ESTIMATED_IMAGES:
            raise DataError(
                f"{unlabelled}, and without copies {counted(len(rows), 'is', 'are')} too few to estimate accuracy. "
                f"Give at least {LEAST_ESTIMATED_IMAGES}, or class folders or a label file."
            )
        probabilities = scores.probabilities[rows]
        unfamiliar = np.asarray(scores.novelty)[rows] > UNFAMILIAR_ABOVE
        accuracy = estimate_accuracy(fit, traffic_of(fit, method, probabilities, unfamiliar))
        values = *accuracy, probabilities.max(1).mean(), unfamiliar.mean()
        found[method] = dict(zip(_MEASURES, map(float, values), strict=True))
    return {"images": len(data), "methods": found}
