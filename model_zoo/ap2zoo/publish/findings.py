"""Measures a new bundle, tells the user in plain words, and keeps the figures for its manifest."""

import logging
from dataclasses import asdict
from typing import Any

import numpy as np

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import Bundle
from ap2serve.inference.bench import measure
from ap2serve.inference.runtime import Runtime
from ap2serve.inference.task import Task
from ap2serve.methods import Method
from ap2serve.tasks.classification import Classification
from ap2serve.text import counted
from ap2zoo.calibration.evidence import Scored
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.advice import class_table, mistakes_table, surest_mistakes
from ap2zoo.evaluation.class_order import check_class_order
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.metrics import Judged
from ap2zoo.evaluation.plan import plan, plan_tables
from ap2zoo.evaluation.scoring import ImageRuntime, score

log = logging.getLogger(__name__)

_REFERENCE_SAMPLES = 300
_WORK = 1.5e9  # multiply-adds of one sample of all the images
_DEAREST_SAMPLE = 4e9
_POOR_BELOW_SAMPLES = 10
_IMAGES_FOR_FIDELITY = 50
_SURE = 0.8  # a mistake at this confidence casts doubt on its label
_TIMED_ROUNDS = 3


def against_labels(task: Task, measured: Scored, kind: str, spare: Scored | None) -> dict[str, Any]:
    """`measured` has one photo of each item, and is called `kind`.

    `spare` images, which no head that answers them was trained on, add to the recall and the doubtful labels.
    """
    *_, method = measured.scores
    found = {m: Judged(own.probabilities, measured.labels).quality() for m, own in measured.scores.items()}
    seen, classes = [measured, spare] if spare else [measured], task.output_names
    probabilities = np.concatenate([part.scores[method].probabilities for part in seen])
    labels = np.concatenate([part.labels for part in seen])
    check_class_order(probabilities, labels, classes)
    if isinstance(task, Classification):
        tables = plan_tables(plan(task, Variant(method), *measured.with_strays(method)))
        mistakes = [m for part in seen for m in surest_mistakes(part.data, part.scores[method], classes)]
        if sure := sorted((m for m in mistakes if m["confidence"] > _SURE), key=lambda m: -m["confidence"]):
            tables.append(mistakes_table(sure))
        log.info("\n%s\n", "\n\n".join(map(str, tables)))
    accuracy = intervals.wilson(found[method]["accuracy"], len(measured.data))
    right = "{value:.1%} of the answers are right (probably {low:.1%} to {high:.1%})".format(**accuracy)
    log.info(
        "On %s, %s. The NLL is %.3f.",
        counted(len(measured.data), f"{kind} image"),
        right,
        found[method]["nll"],
    )
    log.info("%s", class_table(Judged(probabilities, labels).by_class(classes)))
    return {str(name): quality for name, quality in found.items()}


def against_sampling(runtime: ImageRuntime, data: Pixels, cost: float) -> dict[str, Any]:
    """`cost` is that of one sample, divided by the effort."""
    if cost > _DEAREST_SAMPLE:
        log.info("Comparing one pass with sampling would take long here; ap2 evaluate does it.")
        return {}
    data = data.take(slice(min(max(int(_WORK / cost), 8), 200)))
    yardstick = Yardstick(runtime, data, _REFERENCE_SAMPLES)
    distances = yardstick.measure(score(runtime, data, Method.AP2, calibration="variance"))
    worse = min(distances["kl"], distances["std"], key=lambda distance: distance.samples)
    log.info(
        "One pass (ap2) stands in for %s %.0f random samples of the network (%s %s).",
        *({"": "about", ">": "more than", "<": "fewer than"}[worse.bound], worse.samples),
        *("rough: only" if len(data) < _IMAGES_FOR_FIDELITY else "measured on", counted(len(data), "image")),
    )
    if worse.samples < _POOR_BELOW_SAMPLES:
        log.warning(
            "AP2 is poor for this network: %d samples would be closer. "
            "Calibrate on more images or with more effort, or serve mc-N.",
            _POOR_BELOW_SAMPLES,
        )
    details = {name: asdict(distance) for name, distance in distances.items()}
    return {
        "distance_from_sampling": {"images": len(data), "reference_samples": _REFERENCE_SAMPLES, **details}
    }


def report_cost(bundle: Bundle) -> None:
    """Printed but not kept, since it depends on the hardware."""
    runtime: Runtime = Runtime(bundle, choose_device("cpu", 1))
    _, one_pass, sampled = measure(runtime, [Method.AP2, Method.sampling(10)], 1, _TIMED_ROUNDS)
    log.info(
        "An image takes %.2f ms of one core here, which is %.1f plain passes (ap1). "
        "Ten samples take %.1f plain passes.",
        *(one_pass.median_ms, one_pass.times_ap1, sampled.times_ap1),
    )
