"""How well a regression bundle's means, variances and intervals fit labelled rows."""

import numpy as np

from ap2serve.inference.options import parse_options
from ap2serve.inference.runtime import Runtime
from ap2zoo.regression.calibration import log_likelihood
from ap2zoo.regression.rows import Rows

Quality = dict[str, dict[str, float]]  # by target, then by measure


def quality(
    runtime: Runtime,
    rows: Rows,
    method: str,
    calibration: str = "full",
    coverage: float | None = None,
) -> Quality:
    """In the targets' own units. A measure is left out where the method lacks the output that it needs."""
    options = parse_options({"method": method, "calibration": calibration, "coverage": coverage}.items())
    outputs = runtime.task.columns(
        runtime.run(rows.inputs, method, calibration=calibration, seed=1), method, options
    )
    errors = (rows.targets - outputs["mean"]) ** 2
    measures = {"rmse": np.sqrt(errors.mean(0))}
    if "variance" in outputs and outputs["variance"].all():
        measures["log_likelihood"] = log_likelihood(errors, outputs["variance"])
    if "interval" in outputs:
        low, high = np.moveaxis(outputs["interval"], 2, 0)
        measures["interval_coverage"] = ((low <= rows.targets) & (rows.targets <= high)).mean(0)
        measures["interval_width"] = (high - low).mean(0)
    return {
        target.name: {measure: float(values[index]) for measure, values in measures.items()}
        for index, target in enumerate(runtime.manifest.targets)
    }
