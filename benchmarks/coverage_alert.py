"""How many sound bundles raise Ap2CoverageBroken, by simulation. Exits with 1 if that is ever over 5%."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ap2serve.bundle.files import resolve
from ap2serve.bundle.image_manifest import Calibration
from ap2serve.promises.conformal import threshold
from ap2serve.serving.feedback import MOST_LABELLED_CLASSES, tolerated_rates
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification
from benchmarks.limits import Limits

DAYS = 30
_RULES = (Path(__file__).parents[1] / "deploy/chart/monitoring/alerts.yaml").read_text("utf-8")
STANDARD_DEVIATIONS = float(re.search(r"Ap2CoverageBroken.*?> (\S+)", _RULES, re.S)[1])


def tolerated_misses(classes, images, coverage, per_class):
    """What the server counts for one image of each class, by series."""
    names, labels = [str(k) for k in range(classes)], list(range(classes)) * images
    fitted = Calibration(
        temperatures={"ap2": 1},
        conformal_scores={"ap2": [0] * len(labels)},
        conformal_classes={"ap2": labels},
    )
    manifest = open_bundle(resolve("mnist")).manifest.model_copy(
        update={"classes": names, "calibration": fitted}
    )
    rates = list(
        tolerated_rates(SimpleNamespace(task=Classification(manifest)), coverage, per_class).values()
    )
    return np.array(rates if per_class and classes <= MOST_LABELLED_CLASSES else [sum(rates)])


def share_alerted(classes, images, feedback, *, per_class, coverage=0.95, bundles=1000, first_misses=None):
    """On any of 30 days. `images` calibrate each class, and each gets `feedback` labels a day."""
    random, tolerated = (
        np.random.default_rng(0),
        feedback * tolerated_misses(classes, images, coverage, per_class),
    )
    count = images if per_class else images * classes
    rank = threshold(range(1, count + 1), coverage)
    # The share of fresh scores above the rank-th smallest of `count` has this law, whatever the model.
    rates = random.beta(count + 1 - rank, rank, (bundles, classes if per_class else 1))
    if first_misses:
        rates[:, 0] = first_misses
    misses = random.binomial(feedback, rates, (DAYS, bundles, classes))
    if len(tolerated) == 1:
        misses = misses.sum(2, keepdims=True)
    return np.mean(((misses - tolerated) / np.sqrt(1 + tolerated) > STANDARD_DEVIATIONS).any((0, 2)))


if __name__ == "__main__":
    limits = Limits()
    sizes = [(2, 20), (2, 120), (10, 20), (10, 240), (10, 2400), (50, 20), (50, 1000), (100, 20)]
    for (classes, images), per_class in itertools.product(sizes, (False, True)):
        share = max(
            share_alerted(classes, images, feedback, per_class=per_class, coverage=coverage)
            for feedback in (10, 30, 100, 1000, 100_000)
            for coverage in (0.9, 0.95)
        )
        limits.check(
            f"{classes} classes of {images}, per class {per_class}: at most {share:.1%}", share <= 0.05
        )
    for feedback in (100, 1000):
        found = share_alerted(10, 240, feedback, per_class=True, first_misses=0.15)
        print(f"One class of ten covered at 85%, with {feedback} labels a day: {found:.1%}")
    limits.exit()
