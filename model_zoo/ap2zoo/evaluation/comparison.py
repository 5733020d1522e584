"""The methods side by side on labelled images, as fields of the report. Each field is keyed by the variant's name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.options import parse_options
from ap2serve.inference.runtime import Runtime
from ap2serve.methods import Method
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Scores
from ap2serve.tasks.classification import Classification
from ap2zoo.data.damage import CORRUPTIONS
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.metrics import Judged, reliability
from ap2zoo.evaluation.scoring import ImageRuntime, score_together
from ap2zoo.evaluation.tables import Fields

_TIMED_BATCH, _TIMED_ROUNDS = 32, 3
_RISK_POINTS, _SPREAD_POINTS = 200, 2000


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


def scores_of(runtime: ImageRuntime, data: Pixels, variants: Sequence[Variant]) -> dict[Variant, Scores]:
    runs = [(method, {"calibration": calibration}) for method, calibration in variants]
    return dict(zip(variants, score_together(runtime, data, runs), strict=True))


class Request(NamedTuple):
    """The options of `ap2 evaluate`."""

    variants: list[Variant] | None  # None: the task's usual ones
    coverage: float | None
    form: str
    limit: int | None
    reference_images: int
    reference_samples: int
    corrupted_images: int


def against_labels(
    runtime: ImageRuntime, data: Pixels, scores: Mapping[Variant, Scores], coverage: float | None
) -> Fields:
    inputs = next(data.inputs(runtime.manifest.preprocessing, min(_TIMED_BATCH, runtime.pass_size)))
    labels = np.asarray(data.labels)
    jobs = {str(v): partial(runtime.run, inputs, v.method, calibration=v.calibration) for v in scores}
    seconds = interleaved_medians(jobs, _TIMED_ROUNDS)
    # Among the first few images, one error would swamp the curve.
    shown = np.unique(np.linspace(len(data) // 10, len(data) - 1, _RISK_POINTS).astype(int))
    methods, bins, curves = {}, {}, {}
    for variant, own in scores.items():
        name, answers = str(variant), Judged(own.probabilities, labels)
        sets, risks = _of_sets(runtime, variant, own, labels, coverage), answers.risks()
        methods[name] = {
            **answers.quality(),
            "mean_risk": float(risks.mean()),
            **{key: figure and figure["value"] for key, figure in sets.items()},
            "intervals": answers.intervals() | sets,
            "ms_per_image": 1000 * seconds[name] / len(inputs),
        }
        bins[name] = {key: part.tolist() for key, part in reliability(*answers.forecasts)._asdict().items()}
        curves[name] = {"answered": ((shown + 1) / len(data)).tolist(), "errors": risks[shown].tolist()}
    return {"methods": methods, "reliability": bins, "risk": curves}


def _of_sets(
    runtime: ImageRuntime, variant: Variant, scores: Scores, labels: NDArray[Any], coverage: float | None
) -> dict[str, intervals.Measured | None]:
    if not isinstance(runtime.task, Classification):
        return {}
    if not variant.is_conformal(runtime):
        return {"set_coverage": None, "set_size": None}
    sets = runtime.task.sets(scores.probabilities, variant.method, parse_options([("coverage", coverage)]))
    return {
        "set_coverage": None if sets is None else intervals.share(sets[np.arange(len(labels)), labels]),
        "set_size": None if sets is None else intervals.mean(sets.sum(1)),
    }


def against_sampling(runtime: ImageRuntime, data: Pixels, samples: int) -> Fields:
    """Temperatures are left out: they move a method away from sampling on purpose."""
    distances, spread = {}, {}
    if data:
        yardstick = Yardstick(runtime, data, samples)
        sampled = np.sqrt(np.asarray(yardstick.reference.variances)).ravel()
        shown = np.random.default_rng(0).permutation(np.flatnonzero(sampled > 1e-4))[:_SPREAD_POINTS]
        variants = Variant(Method.AP1, "none"), Variant(Method.AP2, "none"), Variant(Method.AP2, "variance")
        for variant, own in scores_of(runtime, data, variants).items():
            name = str(variant)
            distances[name] = {key: asdict(distance) for key, distance in yardstick.measure(own).items()}
            if own.variances is not None:
                one_pass = np.sqrt(own.variances).ravel()
                spread[name] = {"sampled": sampled[shown].tolist(), "one_pass": one_pass[shown].tolist()}
    return {"distance_from_sampling": distances, "reference_images": len(data), "spread": spread}


def under_corruptions(runtime: ImageRuntime, data: Pixels, variants: Sequence[Variant]) -> Fields:
    """For each corruption, a row for each level and variant."""

    def rows(level: float, damaged: Pixels) -> Iterator[Fields]:
        for variant, scores in scores_of(runtime, damaged, variants).items():
            flagged = None if scores.novelty is None else float(np.mean(scores.novelty > UNFAMILIAR_ABOVE))
            quality = Judged(scores.probabilities, np.asarray(data.labels)).quality()
            yield {"variant": str(variant), "level": level, **quality, "unfamiliar": flagged}

    clean = list(rows(0, data))
    found = {name: list(clean) for name in CORRUPTIONS}
    for name, (_, levels, damage) in CORRUPTIONS.items():
        for level in levels:
            found[name] += rows(level, replace(data, values=damage(np.asarray(data.values), level)))
    return found
