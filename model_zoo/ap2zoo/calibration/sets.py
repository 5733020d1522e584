"""The held-out scores from which prediction sets are read."""

import logging
import math
from typing import Any

import numpy as np

from ap2serve.promises.conformal import DEFAULT_COVERAGE, class_scores
from ap2serve.text import listed
from ap2zoo.calibration.evidence import Evidence

log = logging.getLogger(__name__)

_NEEDED = math.ceil(round(DEFAULT_COVERAGE / (1 - DEFAULT_COVERAGE), 9))


def conformal_scores(evidence: Evidence) -> dict[str, Any]:
    labels, fitted, classes = evidence.held_out.labels, {}, {}
    for method, served in evidence.held_out.scores.items():
        scores = class_scores(served.probabilities)[np.arange(len(labels)), labels]
        scores = np.ceil(scores * 1e7) / 1e7  # up, so that rounding can only widen a set
        order = np.lexsort((labels, scores))
        fitted[method], classes[method] = scores[order].tolist(), labels[order].tolist()
    if len(labels) < _NEEDED:
        log.warning(
            "%d held-out images are too few for prediction sets at the default coverage.", len(labels)
        )
    counts = np.bincount(labels, minlength=len(evidence.classes))
    if scarce := [name for name, count in zip(evidence.classes, counts, strict=True) if count < _NEEDED]:
        log.info(
            "Only if you will use coverage_per_class: at %s it needs %d items of each class among those that "
            "certify. With fewer, every prediction set will hold %s: add photos of them.",
            *(DEFAULT_COVERAGE, _NEEDED, listed(scarce)),
        )
    return {"conformal_scores": fitted, "conformal_classes": classes}
