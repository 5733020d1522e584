"""How a model that gives each image one class is judged."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ap2serve.inference.options import parse_options
from ap2serve.methods import Method
from ap2serve.promises.scores import Scores
from ap2serve.tasks.classification import Classification as Served
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation import intervals, metrics
from ap2zoo.evaluation.advice import advice_tables, advise
from ap2zoo.evaluation.comparison import Variant
from ap2zoo.evaluation.evaluate import Measuring
from ap2zoo.evaluation.scoring import ImageRuntime, score
from ap2zoo.evaluation.tables import Table
from ap2zoo.evaluation.unlabelled import unlabelled_report

_MEASURES = {
    "accuracy": ("accuracy", ".2%"),
    "nll": ("NLL", ".4f"),
    "brier": ("Brier", ".4f"),
    "ece": ("ECE", ".4f"),
    "risk_at_90": ("risk at 90%", ".2%"),
    "risk_at_80": ("risk at 80%", ".2%"),
    "set_coverage": ("set coverage", ".2%"),
    "set_size": ("set size", ".3f"),
}


def _further_quality(
    runtime: ImageRuntime,
    variant: Variant,
    scores: Scores,
    labels: NDArray[Any],
    coverage: float | None,
) -> dict[str, Any]:
    risks, sets = metrics.risk_curve(scores.probabilities, labels), None
    if variant.is_conformal(runtime):
        options = parse_options([("coverage", coverage)])
        sets = cast(Served, runtime.task).sets(scores.probabilities, variant.method, options)
    covered = None if sets is None else sets[np.arange(len(labels)), labels]
    counts = {f"risk_at_{p}": round(p / 100 * len(risks)) for p in metrics.ANSWERED_PERCENT}
    return {
        "mean_risk": float(risks.mean()),
        **{key: float(risks[count - 1]) for key, count in counts.items()},
        "set_coverage": None if covered is None else float(covered.mean()),
        "set_size": None if sets is None else float(sets.sum(1).mean()),
        "intervals": {
            **intervals.of_quality(scores.probabilities, labels),
            **{key: intervals.wilson(float(risks[count - 1]), count) for key, count in counts.items()},
            "set_coverage": None if covered is None else intervals.share(covered),
            "set_size": None if sets is None else intervals.mean(sets.sum(1)),
        },
    }


def _opening(
    runtime: ImageRuntime, data: Pixels, scores: Mapping[Variant, Scores], coverage: float | None
) -> tuple[dict[str, Any], list[Table]]:
    """ap1 is always its baseline."""
    variant = min(scores, key=Variant.precedence)
    named = {str(one): found for one, found in scores.items()}
    named = {Method.AP1: named.get(Method.AP1) or score(runtime, data, Method.AP1)} | named
    advice = advise(cast(Served, runtime.task), data, variant, named, coverage)
    return {"advice": advice}, advice_tables(advice)


ONE_CLASS = Measuring(metrics.quality, _MEASURES, _opening, unlabelled_report, _further_quality)
