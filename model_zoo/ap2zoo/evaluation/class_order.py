"""Stops where the labels show that a model's classes are named in the wrong order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.promises.scores import Floats
from ap2zoo.evaluation.metrics import Judged

_LEAST_GAIN = 8  # images that the other order gets right, beyond the one that suggests each of its matches
_SHOWN = 20


def check_class_order(probabilities: Floats, labels: NDArray[np.generic], classes: Sequence[str]) -> None:
    """A label belongs to another output if the two mostly go together, and no other label goes with that output.

    So a weak model, which gives two classes the same answer, is not taken for one with misplaced names.
    """
    answers = Judged(probabilities, labels)
    given = np.flatnonzero(answers.present.any(0))
    truth, claimed = answers.present[:, given], answers.claimed
    both = truth.T.astype(np.float32) @ claimed.astype(np.float32)
    overlap = both / (truth.sum(0)[:, None] + claimed.sum(0) - both)
    rows, outputs = np.arange(len(given)), overlap.argmax(1)
    alone = np.bincount(outputs[overlap.max(1) > 0], minlength=len(classes))[outputs] == 1
    moved = rows[(outputs != given) & (overlap.max(1) > 0.5) & alone]
    # One class alone that is taken for another, of which there are no images, may be an honest confusion.
    if len(moved) < 2 or (both[moved, outputs[moved]] - both[moved, given[moved]] - 1).sum() < _LEAST_GAIN:
        return
    lines = [
        f"  output {outputs[row]} is named {classes[outputs[row]]!r}, but answers for {both[row, outputs[row]]:.0f} "
        f"of the {truth[:, row].sum()} images of {classes[given[row]]!r}"
        for row in sorted(moved, key=outputs.__getitem__)[:_SHOWN]
    ]
    order = dict(enumerate(classes)) | {outputs[row]: classes[given[row]] for row in moved}
    is_whole = len(set(order.values())) == len(classes) <= _SHOWN
    names = ",".join(order.values()) if is_whole else "in the order of its outputs"
    advice = f"If the labels are right, export the model with --classes {names}"
    raise DataError(
        "\n".join(["The labels show that the model's classes are in the wrong order:", *lines, advice])
    )
