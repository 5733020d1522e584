"""`ap2 evaluate` on images with no labels."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ap2serve.errors import DataError, OptionError
from ap2serve.methods import Method
from ap2serve.promises.accuracy import (
    LEAST_ESTIMATED_IMAGES,
    estimate_accuracy,
    fingerprints,
    traffic_of,
    why_no_estimate,
)
from ap2serve.promises.scores import UNFAMILIAR_ABOVE
from ap2serve.text import counted
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation.comparison import Request, Variant
from ap2zoo.evaluation.scoring import ImageRuntime, score
from ap2zoo.evaluation.tables import Measures, Table, cells, headings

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


def unlabelled_report(runtime: ImageRuntime, data: Pixels, source: str, request: Request) -> str:
    from ap2zoo.evaluation.report import html_page, html_table  # only this needs matplotlib

    found = estimates(runtime, data, source, request.variants or [Variant(Method.AP2)])
    name = f"{runtime.manifest.name}/{runtime.manifest.version}"
    if request.form == "json":
        return json.dumps({"model": name, "images": len(data), "methods": found}, indent=2)
    rows = [["method", *headings(_MEASURES)], *([m, *cells(_MEASURES, f)] for m, f in found.items())]
    table = Table(f"Estimated on {len(data)} images without labels", rows, _LEGEND)
    return html_page(f"{name} on {source}", [html_table(table)]) if request.form == "html" else str(table)


def estimates(
    runtime: ImageRuntime, data: Pixels, source: str, variants: Sequence[Variant]
) -> dict[str, dict[str, Any]]:
    manifest, unlabelled = runtime.manifest, f"The images in {source} have no labels"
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
        probabilities, unfamiliar = (
            scores.probabilities[rows],
            np.asarray(scores.novelty)[rows] > UNFAMILIAR_ABOVE,
        )
        accuracy = estimate_accuracy(fit, traffic_of(fit, method, probabilities, unfamiliar))
        values = *accuracy, probabilities.max(1).mean(), unfamiliar.mean()
        found[method] = dict(zip(_MEASURES, map(float, values), strict=True))
    return found
