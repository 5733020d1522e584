"""The methods side by side on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks.classification import prediction_sets
from ap2serve.tasks.scores import UNFAMILIAR_ABOVE, Scores
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.corruptions import CORRUPTIONS
from ap2zoo.evaluation.fidelity import Distance, Yardstick
from ap2zoo.evaluation.scoring import score

ANSWERED_SHARES = (0.8, 0.9)
_TIMED_BATCH, _TIMED_ROUNDS = 32, 3


class Variant(NamedTuple):
    method: str
    calibration: str = "full"

    def __str__(self) -> str:
        return self.method if self.calibration == "full" else f"{self.method}:{self.calibration}"


@dataclass
class Comparison:
    """Each table is keyed by the variant's name."""

    labels: metrics.Labels
    scores: dict[str, Scores] = field(default_factory=dict)
    quality: dict[str, dict[str, Any]] = field(default_factory=dict)
    distances: dict[str, dict[str, Distance]] = field(default_factory=dict)
    against_reference: dict[str, Scores] = field(default_factory=dict)
    reference: Scores | None = None
    corruptions: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


def compare(
    runtime: Runtime, data: Pixels, variants: Sequence[Variant], coverage: float | None
) -> Comparison:
    comparison = Comparison(np.asarray(data.labels))
    inputs = next(data.inputs(runtime.manifest.preprocessing, _TIMED_BATCH))
    jobs = {str(v): partial(runtime.run, inputs, v.method, calibration=v.calibration) for v in variants}
    seconds = interleaved_medians(jobs, _TIMED_ROUNDS)
    for variant in variants:
        name = str(variant)
        comparison.scores[name] = scores = score(
            runtime, data, variant.method, calibration=variant.calibration
        )
        comparison.quality[name] = {
            **metrics.quality(scores.probabilities, comparison.labels),
            **_selective(scores, comparison.labels),
            **_sets(runtime, variant, scores, comparison.labels, coverage),
            "ms_per_image": 1000 * seconds[name] / len(inputs),
        }
    return comparison


def _selective(scores: Scores, labels: metrics.Labels) -> dict[str, float]:
    risks = metrics.risk_curve(scores.probabilities, labels)
    at = {
        f"risk_at_{share:.0%}"[:-1]: float(risks[round(share * len(risks)) - 1]) for share in ANSWERED_SHARES
    }
    return {"mean_risk": float(risks.mean()), **at}


def _sets(
    runtime: Runtime, variant: Variant, scores: Scores, labels: metrics.Labels, coverage: float | None
) -> dict[str, float | None]:
    # Only a variant that has sets at all is held to the coverage that was asked for.
    fitted = variant.calibration == "full" and variant.method in runtime.manifest.calibration.conformal_scores
    sets = None
    if fitted:
        sets = prediction_sets(runtime.manifest, variant.method, scores.probabilities, coverage=coverage)
    if sets is None:
        return {"set_coverage": None, "set_size": None}
    return {
        "set_coverage": float(sets[np.arange(len(labels)), labels].mean()),
        "set_size": float(sets.sum(1).mean()),
    }


def add_distances(comparison: Comparison, runtime: Runtime, data: Pixels, samples: int) -> None:
    """Temperatures are left out: they move a method away from sampling on purpose."""
    yardstick = Yardstick(runtime, data, samples)
    comparison.reference = yardstick.reference
    for variant in (Variant("ap1", "none"), Variant("ap2", "none"), Variant("ap2", "variance")):
        scores = score(runtime, data, variant.method, calibration=variant.calibration)
        comparison.against_reference[str(variant)] = scores
        comparison.distances[str(variant)] = yardstick.measure(scores)


def add_corruptions(
    comparison: Comparison, runtime: Runtime, data: Pixels, variants: Sequence[Variant]
) -> None:
    def rows(level: float, damaged: Pixels) -> list[dict[str, Any]]:
        found = []
        for variant in variants:
            scores = score(runtime, damaged, variant.method, calibration=variant.calibration)
            flagged = None if scores.novelty is None else float(np.mean(scores.novelty > UNFAMILIAR_ABOVE))
            quality = metrics.quality(scores.probabilities, np.asarray(data.labels))
            found.append({"variant": str(variant), "level": level, **quality, "unfamiliar": flagged})
        return found

    clean = rows(0, data)
    for name, corruption in CORRUPTIONS.items():
        comparison.corruptions[name] = list(clean)
        for level in corruption.levels:
            comparison.corruptions[name] += rows(
                level, replace(data, values=corruption.apply(data.values, level))
            )
