"""What a model's promises are certified on: its scores for labelled images, and nothing of the network itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.image_manifest import Calibration
from ap2serve.methods import Method
from ap2serve.promises.scores import Scores
from ap2zoo.data.damage import Damage

ONE_PASS_METHODS = (Method.AP1, Method.AP2)


class Scored(NamedTuple):
    labels: NDArray[Any]
    scores: Mapping[Method, Scores]  # what a request gets from each method of one pass


class Evidence(NamedTuple):
    """Promises to the user are measured on `held_out`, so nothing that they depend on may be fitted to it.

    With cross-fitting it is `fitting` itself, and then no promise may choose anything by the labels.
    """

    classes: Sequence[str]
    fitting: Scored  # each image's novelty is from a fit that has not seen it
    held_out: Scored
    damaged: Callable[[NDArray[np.int64], Damage, float], Scored]  # scores copies of those fitting images
    copies: int  # how many of them the budget allows


Promise = Callable[[Evidence], Mapping[str, Any]]  # gives fields of `Calibration`


def certified(calibration: Calibration, evidence: Evidence, promises: Iterable[Promise]) -> Calibration:
    """`calibration` has the temperatures and the quantiles of novelty with which the scores were made."""
    fields = {name: value for promise in promises for name, value in promise(evidence).items()}
    return Calibration.model_validate(dict(calibration) | fields)
