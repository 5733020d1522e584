"""The stages that follow matching, each of which fits some fields of the manifest's calibration.

A task lists the stages that it wants. A new one is a function of this shape, in a file of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ap2serve.bundle.image_manifest import Calibration
from ap2serve.methods import Method
from ap2zoo.calibration.head import Head, HeadInputs, spread_logits
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.data.damage import Damage
from ap2zoo.likelihood import Likelihood

ONE_PASS_METHODS = (Method.AP1, Method.AP2)
_BATCH = 32


@dataclass(frozen=True)
class Observed:
    """What the network makes of some labelled images."""

    labels: Tensor
    values: Mapping[str, Tensor]  # the fields of `HeadInputs`, and the `plain` logits
    head: Head | None
    novelty: Mapping[str, Tensor]  # as ap1 and ap2 would report it; cross-validated on the fitting images
    samples: Tensor | None = None  # the logits (images, samples, classes) of the first images

    def logits(self, method: str) -> Iterator[tuple[Tensor, Tensor]]:
        """A method's logits (images, classes, samples) and their labels, a batch at a time."""
        source = self.samples if method == Method.MC else self.values["plain"][:, None]
        assert source is not None, "only the fitting images are sampled"
        for rows in torch.arange(len(source)).split(_BATCH):
            if method == Method.AP2:
                inputs = HeadInputs(*(self.values[field][rows] for field in HeadInputs._fields))
                mean, deviations = spread_logits(inputs, self.head)
                yield mean[..., None] + deviations, self.labels[rows]
            else:
                yield source[rows].transpose(1, 2), self.labels[rows]

    def probabilities(self, method: str, likelihood: Likelihood, temperature: float) -> Tensor:
        batches = self.logits(method)
        return torch.cat([likelihood.probabilities(logits / temperature).mean(2) for logits, _ in batches])


class Evidence(NamedTuple):
    """Promises to the user are measured on `held_out`, so nothing that they depend on may be fitted to it."""

    likelihood: Likelihood
    fitting: Observed
    held_out: Observed
    damaged: Callable[
        [NDArray[np.int64], Damage, float], Observed
    ]  # runs damaged copies of those fitting images
    copies: int  # how many of them the budget allows


Stage = Callable[[Evidence, Calibration], Mapping[str, Any]]  # gets what the earlier stages have fitted


def temperatures(evidence: Evidence, earlier: Calibration) -> dict[str, Any]:
    """If one method needs a temperature, all get one. Otherwise like methods fall on both sides of the bar."""
    logits, likelihood = evidence.fitting.logits, evidence.likelihood
    found = {m: fit_temperature(logits(m), likelihood) for m in (*ONE_PASS_METHODS, Method.MC)}
    if set(found.values()) != {1.0}:
        found |= {m: fit_temperature(logits(m), likelihood, 0.0) for m in found if found[m] == 1.0}
    return {"temperatures": found}
