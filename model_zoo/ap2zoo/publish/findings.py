"""Measures a new bundle, tells the user, and keeps the figures for its manifest."""

import logging
from dataclasses import asdict
from typing import Any

from ap2serve.internal import Runtime, bench
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.scoring import ImageRuntime, Quality, score

log = logging.getLogger(__name__)

_REFERENCE_SAMPLES = 300
_WORK = 1.5e9  # multiply-adds of one sample of all the images
_DEAREST_SAMPLE = 4e9
_POOR_BELOW_SAMPLES = 10


def measure(
    runtime: ImageRuntime, data: Pixels, kind: str, cost: float, quality_of: Quality
) -> dict[str, Any]:
    """`data` is in random order, and is called `kind`. `cost` is that of one sample, divided by the effort."""
    found: dict[str, Any] = {"data": kind, "images": len(data)}
    has_noise = runtime.manifest.capabilities.dropout
    if data.labels is not None:
        for method in ["ap1", "ap2"] if has_noise else ["ap1"]:
            found[method] = quality = quality_of(score(runtime, data, method).probabilities, data.labels)
            summary = (
                f"accuracy {quality['accuracy']:.2%}, NLL {quality['nll']:.4f}, ECE {quality['ece']:.4f}"
            )
            log.info("%s on %d %s images: %s", method, len(data), kind, summary)
    if has_noise and cost > _DEAREST_SAMPLE:
        log.info("The distance from sampling would take long to measure; ap2 evaluate measures it.")
    elif has_noise:
        found["distance_from_sampling"] = _fidelity(
            runtime, data.take(slice(min(max(int(_WORK / cost), 8), 200)))
        )
    return found


def report_cost(runtime: Runtime) -> None:
    """Printed but not kept, since it depends on the hardware and on what else it is doing."""
    plain, *others = bench.measure(runtime, ["ap2", "mc-10"], batch=1, rounds=3)
    ratios = ", ".join(f"{cost.method} {cost.times_ap1:.2f} times that" for cost in others)
    log.info("Cost of one image here: ap1 %.2f ms, %s", plain.median_ms, ratios)


def _fidelity(runtime: ImageRuntime, data: Pixels) -> dict[str, Any]:
    yardstick = Yardstick(runtime, data, _REFERENCE_SAMPLES)
    distances = yardstick.measure(score(runtime, data, "ap2", calibration="variance"))
    log.info(
        "Distance from mc-%d on %d images: KL %s, standard deviations %s",
        *(_REFERENCE_SAMPLES, len(data), distances["kl"], distances["std"]),
    )
    if min(distances["kl"].samples, distances["std"].samples) < _POOR_BELOW_SAMPLES:
        log.warning(
            "AP2 is poor for this network: %d samples would be closer. "
            "Calibrate on more images or with more effort, or serve mc-N.",
            _POOR_BELOW_SAMPLES,
        )
    details = {name: asdict(distance) for name, distance in distances.items()}
    return {"images": len(data), "reference_samples": _REFERENCE_SAMPLES, **details}
