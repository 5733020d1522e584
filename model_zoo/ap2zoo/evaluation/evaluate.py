"""`ap2 evaluate` for a model that gives classes to images."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.inference.options import parse_options
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE
from ap2serve.promises.scores import Scores
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import Fingerprints
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import described, one_of_each
from ap2zoo.evaluation.class_order import check_class_order
from ap2zoo.evaluation.comparison import Request, Variant, add_corruptions, add_distances, compare
from ap2zoo.evaluation.scoring import ImageRuntime, Quality
from ap2zoo.evaluation.tables import Measures, Table, tables

log = logging.getLogger(__name__)

USUAL_VARIANTS = (
    Variant(Method.AP1, "none"),
    Variant(Method.AP1),
    Variant(Method.AP2, "none"),
    Variant(Method.AP2),
    Variant(Method.sampling(100)),
)


class Measuring(NamedTuple):
    """How one task's answers are judged."""

    quality: Quality
    measures: Measures  # the columns of the table
    # What the report begins with, given the coverage: fields of the JSON, and the same as tables.
    opening: Callable[
        [ImageRuntime, Pixels, Mapping[Variant, Scores], float | None], tuple[dict[str, Any], list[Table]]
    ]
    without_labels: Callable[[ImageRuntime, Pixels, str, Request], str]  # the report on such images
    # What only this command measures, from the labels and the coverage.
    further_quality: Callable[[ImageRuntime, Variant, Scores, NDArray[Any], float | None], dict[str, Any]] = (
        lambda *_: {}
    )


def evaluate(
    measuring: Measuring,
    runtime: ImageRuntime,
    opened: DataSet,
    data: str,
    trained_on: Fingerprints | None,
    request: Request,
) -> str:
    """`data` is what the user called `opened`."""
    from ap2zoo.evaluation.report import html_report, json_report  # only this needs matplotlib

    manifest, has_sets = runtime.manifest, "set_coverage" in measuring.measures
    if not has_sets:
        runtime.task.check_options(parse_options([("coverage", request.coverage)]))
    listed = opened.for_evaluation()
    # In random order, so that the first few are a fair sample.
    chosen = listed.take(np.random.default_rng(0).permutation(len(listed))[: request.limit])
    images = opened.load_unseen(chosen, manifest.preprocessing, manifest.classes, trained_on)
    if images.labels is None:
        return measuring.without_labels(runtime, images, data, request)
    images = trials(images)
    has_noise, labels = manifest.capabilities.dropout, np.asarray(images.labels)
    variants = request.variants or [v for v in USUAL_VARIANTS if has_noise or v.method == Method.AP1]

    def measure(variant: Variant, scores: Scores) -> dict[str, Any]:
        check_class_order(scores.probabilities, labels, manifest.classes)
        further = measuring.further_quality(runtime, variant, scores, labels, request.coverage)
        return measuring.quality(scores.probabilities, labels) | further

    comparison = compare(runtime, images, variants, measure)
    if request.reference_images and has_noise:
        sampled = images.take(slice(request.reference_images))
        add_distances(comparison, runtime, sampled, request.reference_samples)
    if request.corrupted_images and request.form != "table":
        corrupted = images.take(slice(request.corrupted_images))
        add_corruptions(comparison, runtime, corrupted, variants, measuring.quality)
    name = f"{manifest.name}/{manifest.version}"
    coverage = (request.coverage or DEFAULT_COVERAGE) if has_sets else None
    scores = {variant: comparison.scores[str(variant)] for variant in variants}
    fields, shown = measuring.opening(runtime, images, scores, request.coverage)
    if request.form == "json":
        settings = {"data": data, "coverage": coverage, "reference_samples": request.reference_samples}
        return json_report({"model": name, **settings, **fields}, comparison)
    shown += tables(comparison, measuring.measures, coverage, request.reference_samples)
    if request.form == "html":
        return html_report(f"{name} on {data}", comparison, shown, fields["advice"])
    return "\n\n".join(map(str, shown))


def trials(data: Pixels) -> Pixels:
    chosen = one_of_each(data)
    if len(chosen) < len(data):
        log.info("There are %s to measure on, and one photo of each item counts.", described(data))
    return chosen
