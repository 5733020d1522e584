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
from ap2serve.methods import Method
from ap2serve.promises.scores import Floats, Scores
from ap2serve.text import counted
from ap2zoo.data.images import Pixels, presence
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.class_order import check_class_order, claims
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.scoring import ImageRuntime, Quality, score

log = logging.getLogger(__name__)

_REFERENCE_SAMPLES = 300
_WORK = 1.5e9  # multiply-adds of one sample of all the images
_DEAREST_SAMPLE = 4e9
_POOR_BELOW_SAMPLES = 10
_IMAGES_FOR_FIDELITY = 50
_IMAGES_FOR_ECE = 1000
_IMAGES_FOR_RECALL = 10  # of a class
_MOST_SPARE_IMAGES = 100
_CLASSES_SHOWN = 10
_CHANCE_DRAWS = 10
_TIMED_ROUNDS, _TURN_S = 3, 0.03


def measure(
    runtime: ImageRuntime,
    scores_of: Callable[[Pixels, Sequence[Method]], dict[Method, Scores]],
    data: Pixels,
    kind: str,
    cost: float,
    quality_of: Quality,
    spare: Pixels,
) -> dict[str, Any]:
    """`data` is from `one_of_each`, and is called `kind`. `cost` is that of one sample, divided by the effort.

    `spare` images, which were not trained on either, add to the recall of classes that are scarce in `data`.
    """
    found: dict[str, Any] = {"data": kind, "images": len(data)}
    has_noise = runtime.manifest.capabilities.dropout
    if data.labels is not None:
        for method, scores in scores_of(
            data, [Method.AP1, Method.AP2] if has_noise else [Method.AP1]
        ).items():
            probabilities = scores.probabilities
            found[method] = quality_of(probabilities, data.labels)
        labels = data.labels
        if extra := _of_scarce_classes(spare, presence(labels, probabilities.shape[1])):
            probabilities = np.concatenate([probabilities, scores_of(extra, [method])[method].probabilities])
            labels = np.concatenate([labels, np.asarray(extra.labels)])
        check_class_order(probabilities, labels, runtime.manifest.classes)
        _report_quality(found[method], probabilities[: len(data)], data.labels, kind, quality_of)
        _report_recall(probabilities, labels, runtime.manifest.classes, len(labels) - len(data))
    if has_noise and cost > _DEAREST_SAMPLE:
        log.info("Comparing one pass with sampling would take long here; ap2 evaluate does it.")
    elif has_noise:
        found["distance_from_sampling"] = _fidelity(
            runtime, data.take(slice(min(max(int(_WORK / cost), 8), 200)))
        )
    return found


def _report_quality(
    quality: dict[str, float], probabilities: Floats, labels: NDArray[Any], kind: str, quality_of: Quality
) -> None:
    count, accuracy = len(labels), intervals.wilson(quality["accuracy"], len(labels))
    log.info(
        "On %s, %.1f%% of the answers are right (95%% interval: %.0f to %.0f%%). The NLL is %.3f.",
        counted(count, f"{kind} image"),
        *(100 * accuracy[key] for key in ("value", "low", "high")),
        quality["nll"],
    )
    caveat = ""
    if count < _IMAGES_FOR_ECE:
        chance = _ece_by_chance(probabilities, labels.ndim == 2, quality_of)
        caveat = f" That is rough: with only {counted(count, 'image')}, chance alone gives about {100 * chance:.1f}."
    log.info("Its confidence is off by %.1f points on average (ECE).%s", 100 * quality["ece"], caveat)


def _ece_by_chance(probabilities: Floats, several: bool, quality_of: Quality) -> float:
    """What perfect probabilities would score on so many images: the labels are drawn from them."""
    random = np.random.default_rng(0)

    def drawn() -> NDArray[Any]:
        if several:
            return random.random(probabilities.shape) < probabilities
        return np.asarray((probabilities / random.exponential(size=probabilities.shape)).argmax(1))

    return float(np.mean([quality_of(probabilities, drawn())["ece"] for _ in range(_CHANCE_DRAWS)]))


def _of_scarce_classes(spare: Pixels, present: NDArray[np.bool_]) -> Pixels:
    """Those of the scarcest classes come first."""
    counts = present.sum(0)
    if spare.labels is None:
        return spare.take(slice(0))
    rarest = np.where(presence(spare.labels, len(counts)), counts, _IMAGES_FOR_RECALL).min(1)
    order = np.argsort(rarest, kind="stable")
    return spare.take(order[rarest[order] < _IMAGES_FOR_RECALL][:_MOST_SPARE_IMAGES])


def _report_recall(probabilities: Floats, labels: NDArray[Any], classes: Sequence[str], added: int) -> None:
    present = presence(labels, len(classes))
    hits, counts = (present & claims(probabilities, labels.ndim == 2)).sum(0), present.sum(0)
    recalls = {k: intervals.wilson(hits[k] / counts[k], counts[k]) for k in np.flatnonzero(counts).tolist()}
    # Among many classes, those that are surely weak matter, and not those whose one image was wrong.
    shown = sorted(recalls, key=lambda k: recalls[k]["high"])[:_CLASSES_SHOWN]
    which = "each class" if len(shown) == len(recalls) else f"the {len(shown)} weakest classes"
    topped_up = (
        f", adding {counted(added, 'fitting image')} to classes that had under {_IMAGES_FOR_RECALL} images"
    )
    lines = [f"Share recognised in {which} (recall){topped_up if added else ''}:"]
    width = max((len(classes[k]) for k in shown), default=0)
    for k in sorted(shown, key=lambda k: recalls[k]["value"]):
        recall = recalls[k]
        lines.append(
            f"  {classes[k]:{width}}  {recall['value']:4.0%}  "
            f"({hits[k]} of {counts[k]}; interval {100 * recall['low']:.0f} to {recall['high']:.0%})"
        )
    log.info("%s", "\n".join(lines))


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
