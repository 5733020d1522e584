"""`ap2 evaluate` for a model that gives classes to images. The report is plain values, from which all is shown."""

import json
import logging

import numpy as np

from ap2serve.inference.options import parse_options
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE
from ap2zoo.calibration.evidence import Scored
from ap2zoo.calibration.parts import Parts, with_strays
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import Fingerprints
from ap2zoo.data.images import Pixels
from ap2zoo.data.items import described, one_of_each
from ap2zoo.evaluation.advice import advice_tables, advise
from ap2zoo.evaluation.class_order import check_class_order
from ap2zoo.evaluation.comparison import (
    Request,
    Variant,
    against_labels,
    against_sampling,
    scores_of,
    under_corruptions,
)
from ap2zoo.evaluation.scoring import ImageRuntime
from ap2zoo.evaluation.tables import Fields, method_tables
from ap2zoo.evaluation.unlabelled import estimates, estimates_table

log = logging.getLogger(__name__)

USUAL_VARIANTS = (
    Variant(Method.AP1, "none"),
    Variant(Method.AP1),
    Variant(Method.AP2, "none"),
    Variant(Method.AP2),
    Variant(Method.sampling(100)),
)


def evaluate(
    runtime: ImageRuntime, opened: DataSet, data: str, trained_on: Fingerprints | None, request: Request
) -> str:
    """`data` is what the user called `opened`."""
    manifest, listed = runtime.manifest, opened.for_evaluation()
    if "coverage" not in runtime.task.takes:
        runtime.task.check_options(parse_options([("coverage", request.coverage)]))
    # In random order, so that the first few are a fair sample.
    chosen = listed.take(np.random.default_rng(0).permutation(len(listed))[: request.limit])
    images = opened.load_unseen(chosen, manifest.preprocessing, manifest.classes, trained_on)
    report: Fields = {"model": f"{manifest.name}/{manifest.version}", "data": data}
    if images.labels is None:
        report |= estimates(runtime, images, data, request.variants or [Variant(Method.AP2)])
        tables = [estimates_table(report)]
    else:
        measured = trials(images)
        parts = Parts(measured, measured)
        strays = None if opened.test else with_strays(parts, opened, manifest.preprocessing).strays
        report |= _measured(runtime, measured, strays, request)
        tables = [*advice_tables(report["advice"]), *method_tables(report)]
    if request.form == "html":
        from ap2zoo.evaluation.report import html_report  # only this needs matplotlib

        return html_report(report, tables)
    return json.dumps(report, indent=2) if request.form == "json" else "\n\n".join(map(str, tables))


def _measured(runtime: ImageRuntime, images: Pixels, strays: Pixels | None, request: Request) -> Fields:
    task, has_noise = runtime.task, runtime.manifest.capabilities.dropout
    variants = request.variants or [v for v in USUAL_VARIANTS if has_noise or v.method == Method.AP1]
    baseline, first = Variant(Method.AP1), min(variants, key=Variant.precedence)
    scores = scores_of(runtime, images, list(dict.fromkeys([baseline, *variants])))
    check_class_order(scores[first].probabilities, np.asarray(images.labels), task.output_names)
    named = {Method(str(variant)): own for variant, own in scores.items()}
    of_strays = {Method(str(first)): scores_of(runtime, strays, [first])[first]} if strays else None
    sampled = images.take(slice(request.reference_images if has_noise else 0))
    corrupted = images.take(slice(request.corrupted_images if request.form != "table" else 0))
    return {
        "coverage": (request.coverage or DEFAULT_COVERAGE) if "coverage" in task.takes else None,
        "reference_samples": request.reference_samples,
        "advice": advise(task, Scored(images, named, of_strays), first, request.coverage),
        "images": len(images),
        **against_labels(runtime, images, {v: scores[v] for v in variants}, request.coverage),
        **against_sampling(runtime, sampled, request.reference_samples),
        "corruptions": under_corruptions(runtime, corrupted, variants) if corrupted else {},
    }


def trials(data: Pixels) -> Pixels:
    chosen = one_of_each(data)
    if len(chosen) < len(data):
        log.info("There are %s to measure on, and one photo of each item counts.", described(data))
    return chosen
