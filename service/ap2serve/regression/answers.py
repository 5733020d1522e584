"""From rows to the outputs of a reply. The server, `Regressor` and `ap2 evaluate` all go through here."""

import time
from collections.abc import Callable

from ap2serve.errors import OptionError
from ap2serve.inference.answers import Answers
from ap2serve.inference.options import Options
from ap2serve.regression.intervals import interval, score_limits
from ap2serve.regression.manifest import RegressionManifest
from ap2serve.regression.runtime import RegressionRuntime
from ap2serve.scores import Floats


def check_regression_options(manifest: RegressionManifest, options: Options) -> None:
    """Refuses what the model cannot offer, before any time goes into the request."""
    for name in ("input_variance", "top_k"):
        if getattr(options, name):
            raise OptionError(f"{manifest.name} is a regression model, which has no {name}. Leave it out.")
    for method in options.methods:
        score_limits(manifest, method, options.coverage, options.calibration)


def answer_rows(
    runtime: RegressionRuntime, rows: Floats, options: Options, cancelled: Callable[[], bool] | None = None
) -> Answers:
    """Runs every method in `options` on one batch."""
    columns, timings_ms = {}, {}
    for method in options.methods:
        start = time.perf_counter()
        normal = runtime.run(
            rows, method, calibration=options.calibration, seed=options.seed or 0, cancelled=cancelled
        )
        timings_ms[method] = (time.perf_counter() - start) * 1000
        columns[method] = {field: values for field, values in normal._asdict().items() if values is not None}
        limits = score_limits(runtime.manifest, method, options.coverage, options.calibration)
        if limits is not None:
            columns[method]["interval"] = interval(normal, limits)
    return Answers(columns, timings_ms)
