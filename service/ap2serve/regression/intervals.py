"""Prediction intervals by split conformal prediction, for each target on its own.

A row's score is |y − mean| over the predicted deviation. The interval holds the values that score no higher
than enough of the held-out rows did. `ap1` predicts no deviation, so its intervals all have one width.
"""

import math

import numpy as np

from ap2serve.conformal import DEFAULT_COVERAGE, threshold
from ap2serve.errors import OptionError
from ap2serve.regression.manifest import RegressionManifest
from ap2serve.regression.runtime import Normal
from ap2serve.scores import Floats


def residual_scores(normal: Normal, targets: Floats) -> Floats:
    return np.asarray(np.abs(targets - normal.mean) / _deviation(normal))


def score_limits(
    manifest: RegressionManifest, method: str, coverage: float | None = None, calibration: str = "full"
) -> Floats | None:
    """Each target's highest score inside the interval, or None where the promise was not fitted.

    Only a `coverage` that was asked for, and cannot be kept, is an error.
    """
    fitted = manifest.calibration.conformal_scores
    limits = [threshold(scores, coverage or DEFAULT_COVERAGE) for scores in fitted.get(method, [])]
    if calibration != "full":
        reason = "Intervals are fitted for calibration=full"
    elif not limits:
        reason = f"Intervals are fitted for {', '.join(fitted)}, not for {method}"
    elif None in limits:
        count = len(fitted[method][0])
        reason = (
            f"The {count} held-out rows of {manifest.name} support a coverage of at most "
            f"{math.floor(1e6 * count / (count + 1)) / 1e6}. Ask for less, or calibrate on more rows"
        )
    else:
        return np.array(limits, np.float64)
    if coverage is None:
        return None
    raise OptionError(f"A coverage of {coverage} cannot be kept. {reason}.", code="coverage_unavailable")


def interval(normal: Normal, limits: Floats) -> Floats:
    """As (rows, targets, 2): the lower end, then the upper."""
    reach = limits * _deviation(normal)
    return np.stack([normal.mean - reach, normal.mean + reach], axis=2)


def _deviation(normal: Normal) -> Floats | float:
    return 1.0 if normal.variance is None else np.sqrt(normal.variance)
