"""Prediction sets by split conformal prediction.

A class's score is 1 − its probability, or 0 for the likeliest class. The set holds the classes that score no
higher than the true class did on enough of the held-out images, so it is never empty.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import OptionError
from ap2serve.format.manifest import Manifest
from ap2serve.scores import Floats

DEFAULT_COVERAGE = 0.95


def class_scores(probabilities: Floats) -> Floats:
    scores = 1 - probabilities.astype(np.float64)
    scores[np.arange(len(scores)), probabilities.argmax(1)] = 0
    return scores


def threshold(ascending_scores: list[float], coverage: float) -> float | None:
    """The ⌈(n + 1)·coverage⌉-th smallest of n scores, or None if there are too few."""
    rank = max(math.ceil(round((len(ascending_scores) + 1) * coverage, 9)), 1)
    return ascending_scores[rank - 1] if rank <= len(ascending_scores) else None


def prediction_sets(
    manifest: Manifest,
    method: str,
    probabilities: Floats,
    *,
    coverage: float | None = None,
    calibration: str = "full",
    input_variance: float = 0.0,
) -> NDArray[np.bool_] | None:
    """Which classes are in each image's set, or None where the promise was not fitted.

    Only a `coverage` that was asked for, and cannot be kept, is an error.
    """
    fitted = manifest.calibration.conformal_scores
    held_out = fitted.get(method, [])
    limit = threshold(held_out, DEFAULT_COVERAGE if coverage is None else coverage)
    if not fitted:
        reason = f"{manifest.name} has no prediction sets. Run `ap2 calibrate` on labelled images"
    elif calibration != "full" or input_variance:
        reason = "Prediction sets are fitted for calibration=full with no input noise"
    elif not held_out:
        reason = f"Prediction sets are fitted for {' and '.join(fitted)}, not for {method}"
    elif limit is None:
        most = math.floor(1e6 * len(held_out) / (len(held_out) + 1)) / 1e6
        reason = (
            f"The {len(held_out)} held-out images of {manifest.name} support a coverage of at most {most}. "
            "Ask for less, or calibrate on more images"
        )
    else:
        return class_scores(probabilities) <= limit
    if coverage is None:
        return None
    raise OptionError(f"A coverage of {coverage} cannot be kept. {reason}.", code="coverage_unavailable")
