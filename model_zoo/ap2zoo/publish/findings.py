"""Measures a new bundle, tells the user in plain words, and keeps the figures for its manifest."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import Bundle
from ap2serve.inference.runtime import Runtime
from ap2serve.inference.task import Task
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats, Scores
from ap2serve.tasks.classification import Classification
from ap2serve.text import counted
from ap2zoo.data.images import Pixels, presence
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.advice import mistakes_table, surest_mistakes
from ap2zoo.evaluation.class_order import check_class_order, claims
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.plan import plan, plan_tables
from ap2zoo.evaluation.scoring import ImageRuntime, Quality, score
from ap2zoo.evaluation.tables import Table

log = logging.getLogger(__name__)

_REFERENCE_SAMPLES = 300
_WORK = 1.5e9  # multiply-adds of one sample of all the images
_DEAREST_SAMPLE = 4e9
_POOR_BELOW_SAMPLES = 10
_IMAGES_FOR_FIDELITY = 50
_MOST_SPARE_IMAGES = 2000
_CLASSES_SHOWN = 10
_SURE = 0.8  # a mistake at this confidence casts doubt on its label
_TIMED_ROUNDS, _TURN_S = 3, 0.03


def measure(
    runtime: ImageRuntime,
    task: Task,
    scores_of: Callable[[Pixels, Sequence[Method]], dict[Method, Scores]],
    data: Pixels,
    kind: str,
    cost: float,
    quality_of: Quality,
    spare: Pixels,
) -> dict[str, Any]:
    """`data` is from `one_of_each`, and is called `kind`. `cost` is that of one sample, divided by the effort.

    `spare` images, which no head that answers them was trained on, add to the recall and the doubtful labels.
    """
    found: dict[str, Any] = {"data": kind, "images": len(data)}
    has_noise, classes = runtime.manifest.capabilities.dropout, runtime.manifest.classes
    if data.labels is not None:
        scores = scores_of(data, methods := [Method.AP1, Method.AP2] if has_noise else [Method.AP1])
        found |= {method: quality_of(scores[method].probabilities, data.labels) for method in methods}
        method, spare = methods[-1], spare.take(slice(0 if spare.labels is None else _MOST_SPARE_IMAGES))
        seen = [(data, scores[method]), *([(spare, scores_of(spare, [method])[method])] if spare else [])]
        probabilities = np.concatenate([own.probabilities for _, own in seen])
        labels = np.concatenate([np.asarray(part.labels) for part, _ in seen])
        check_class_order(probabilities, labels, classes)
        if isinstance(task, Classification):
            tables = plan_tables(plan(task, Variant(method), scores[method], data.labels))
            mistakes = [
                m for part in seen for m in surest_mistakes(*part, classes) if m["confidence"] > _SURE
            ]
            tables += [mistakes_table(sorted(mistakes, key=lambda m: -m["confidence"]))] if mistakes else []
            log.info("\n%s\n", "\n\n".join(map(str, tables)))
        accuracy = intervals.wilson(found[method]["accuracy"], len(data))
        right = "{value:.1%} of the answers are right (probably {low:.1%} to {high:.1%})".format(**accuracy)
        images = counted(len(data), f"{kind} image")
        log.info("On %s, %s. The NLL is %.3f.", images, right, found[method]["nll"])
        _report_recall(probabilities, labels, classes)
    if has_noise and cost > _DEAREST_SAMPLE:
        log.info("Comparing one pass with sampling would take long here; ap2 evaluate does it.")
    elif has_noise:
        found["distance_from_sampling"] = _fidelity(
            runtime, data.take(slice(min(max(int(_WORK / cost), 8), 200)))
        )
    return found


def _report_recall(probabilities: Floats, labels: NDArray[Any], classes: Sequence[str]) -> None:
    present = presence(labels, len(classes))
    hits, counts = (present & claims(probabilities, labels.ndim == 2)).sum(0), present.sum(0)
    recalls = {k: intervals.wilson(hits[k] / counts[k], counts[k]) for k in np.flatnonzero(counts).tolist()}
    # Among many classes, those that are surely weak matter, and not those whose one image was wrong.
    shown = sorted(recalls, key=lambda k: recalls[k]["high"])[:_CLASSES_SHOWN]
    rows = [[classes[k], intervals.shown(recalls[k], ".0%"), f"{hits[k]} of {counts[k]}"] for k in shown]
    log.info("%s", Table("The weakest classes", [["class", "recognised (recall)", "images"], *rows]))


def _fidelity(runtime: ImageRuntime, data: Pixels) -> dict[str, Any]:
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
    return {"images": len(data), "reference_samples": _REFERENCE_SAMPLES, **details}


def report_cost(bundle: Bundle) -> None:
    """Printed but not kept, since it depends on the hardware."""
    plain, one_pass, sampled = processor_seconds(
        bundle, [Method.AP1, Method.AP2, Method.sampling(10)]
    ).values()
    log.info(
        "An image takes %.2f ms of one core here, which is %.1f plain passes (ap1). "
        "Ten samples take %.1f plain passes.",
        *(1000 * one_pass, one_pass / plain, sampled / plain),
    )


def processor_seconds(bundle: Bundle, methods: Sequence[str]) -> dict[str, float]:
    """For one image. One thread runs it and only that thread's own time counts, so other programs do not."""
    runtime: Runtime = Runtime(bundle, choose_device("cpu", 1))
    image, best = runtime.task.made_up_inputs(1), dict.fromkeys(methods, math.inf)
    for _ in range(_TIMED_ROUNDS):
        for method in methods:
            noise = runtime.task.plain_options(method).input_variance
            seconds = _turn(partial(runtime.run, image, method, input_variance=noise))
            best[method] = min(best[method], seconds)
    return best


def _turn(job: Callable[[], object]) -> float:
    """Many runs share one reading, since on some systems this clock ticks only every 10 ms."""
    start, runs = time.thread_time(), 0
    while (spent := time.thread_time() - start) < _TURN_S:
        job()
        runs += 1
    return spent / runs
