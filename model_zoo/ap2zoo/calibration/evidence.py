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
    strays: Mapping[Method, Scores] | None = None  # the same for images that are none of the classes

    @property
    def labels(self) -> NDArray[Any]:
        return np.asarray(self.data.labels)

    def with_strays(self, method: Method) -> tuple[Scores, NDArray[Any]]:
        """What decisions are judged on. A stray has the label −1, so that no answer to it is right."""
        if not self.strays:
            return self.scores[method], self.labels
        own, other = vars(self.scores[method]), vars(self.strays[method])
        joined = {field: np.concatenate([x, other[field]]) for field, x in own.items() if x is not None}
        return Scores(**joined), np.pad(self.labels, (0, len(other["entropy"])), constant_values=-1)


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
