"""What clients can ask of a version, so that the next one does not take it from them."""

from contextlib import suppress

from ap2serve.bundle.manifest import Manifest
from ap2serve.errors import OptionError
from ap2serve.inference.options import parse_options
from ap2serve.inference.task import TASKS
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE

# The usual rates stand for all. The lowest one that can be certified moves a little with every calibration.
_RATES = (0.01, 0.02, 0.05, 0.1)
_REQUESTS = [
    *(("max_error", rate) for rate in _RATES),
    ("coverage", DEFAULT_COVERAGE),
    ("coverage_per_class", "true"),
    ("embedding", "true"),
    ("input_variance", 0.01),
    ("method", Method.AP2),
]
# Not the estimate of accuracy: no request fails without it, and calibration says when it leaves it out.
_FITS = {"decisions": "decisions", "novelty_quantiles": "novelty"}


def abilities(manifest: Manifest) -> list[str]:
    """In the words of a message."""
    task, found = TASKS[manifest.task](manifest), [manifest.task]
    for name, value in _REQUESTS:
        with suppress(OptionError):
            task.check_options(options := parse_options([(name, value)]))
            task.graph(options.method, options.calibration, options.input_variance)
            found.append(f"{name}={value}")
    fits = getattr(manifest, "calibration", None)
    found += [words for field, words in _FITS.items() if getattr(fits, field, None)]
    for name, lowest in task.info.get("lowest_max_miss", {}).items():
        found += [f"max_miss={name}:{rate}" for rate in _RATES if rate >= lowest]
    return found + [f"the output {name!r}" for name in task.output_names]
