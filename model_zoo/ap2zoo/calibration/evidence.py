"""What a model's promises are certified on: its scores for labelled images, and nothing of the network itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.methods import Method
from ap2serve.promises.scores import Scores
from ap2zoo.data.damage import Damage
from ap2zoo.data.images import Pixels

ONE_PASS_METHODS = (Method.AP1, Method.AP2)


class Scored(NamedTuple):
    data: Pixels
    scores: Mapping[Method, Scores]  # what a request gets from each method of one pass

    @property
    def labels(self) -> NDArray[Any]:
        return np.asarray(self.data.labels)


class Evidence(NamedTuple):
    """Promises to the user are measured on `held_out`, so nothing that they depend on may be fitted to it.

    With cross-fitting it is `fitting` itself, and then no promise may choose anything by the labels.
    """

    classes: Sequence[str]
    fitting: Scored  # each image's novelty is from a fit that has not seen it
    held_out: Scored
    damaged: Callable[[NDArray[np.int64], Damage, float], Scored]  # scores copies of those fitting images
    copies: int  # how many of them the budget allows
    strays: Mapping[Method, Scores] | None = None  # of images of none of the classes, beside `held_out`


Promise = Callable[[Evidence], Mapping[str, Any]]  # gives fields of `Calibration`
