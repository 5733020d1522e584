"""The methods side by side on labelled images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.runtime import Runtime
from ap2serve.methods import Method
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Scores
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.corruptions import CORRUPTIONS
from ap2zoo.evaluation.fidelity import Distance, Yardstick
from ap2zoo.evaluation.scoring import ImageRuntime, Quality, score

_TIMED_BATCH, _TIMED_ROUNDS = 32, 3


class Variant(NamedTuple):
    method: str
    calibration: str = "full"

    def __str__(self) -> str:
        return self.method if self.calibration == "full" else f"{self.method}:{self.calibration}"

    def precedence(self) -> tuple[bool, bool]:
        """A report opens with the least: ap2, or else the first method that is fully calibrated."""
        return self != Variant(Method.AP2), self.calibration != "full"

    def is_conformal(self, runtime: Runtime) -> bool:
        """Only a variant that has sets or intervals at all is held to the coverage that was asked for."""
        return self.calibration == "full" and self.method in runtime.manifest.calibration.conformal_scores


class Request(NamedTuple):
    """The options of `ap2 evaluate`."""

    variants: list[Variant] | None  # None: the task's usual ones
    coverage: float | None
    form: str
    limit: int | None
    reference_images: int
    reference_samples: int
    corrupted_images: int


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
    runtime: ImageRuntime,
    data: Pixels,
    variants: Sequence[Variant],
    measure: Callable[[Variant, Scores], dict[str, Any]],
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
            **measure(variant, scores),
            "ms_per_image": 1000 * seconds[name] / len(inputs),
        }
    return comparison


def add_distances(comparison: Comparison, runtime: ImageRuntime, data: Pixels, samples: int) -> None:
    """Temperatures are left out: they move a method away from sampling on purpose."""
    yardstick = Yardstick(runtime, data, samples)
    comparison.reference = yardstick.reference
    for variant in (
        Variant(Method.AP1, "none"),
        Variant(Method.AP2, "none"),
        Variant(Method.AP2, "variance"),
    ):
        scores = score(runtime, data, variant.method, calibration=variant.calibration)
        comparison.against_reference[str(variant)] = scores
        comparison.distances[str(variant)] = yardstick.measure(scores)


def add_corruptions(
    comparison: Comparison,
    runtime: ImageRuntime,
    data: Pixels,
    variants: Sequence[Variant],
    quality_of: Quality,
) -> None:
    def rows(level: float, damaged: Pixels) -> list[dict[str, Any]]:
        found = []
        for variant in variants:
            scores = score(runtime, damaged, variant.method, calibration=variant.calibration)
            flagged = None if scores.novelty is None else float(np.mean(scores.novelty > UNFAMILIAR_ABOVE))
            quality = quality_of(scores.probabilities, np.asarray(data.labels))
            found.append({"variant": str(variant), "level": level, **quality, "unfamiliar": flagged})
        return found

    clean = rows(0, data)
    for name, corruption in CORRUPTIONS.items():
        comparison.corruptions[name] = list(clean)
        for level in corruption.levels:
            comparison.corruptions[name] += rows(
                level, replace(data, values=corruption.apply(data.values, level))
            )
