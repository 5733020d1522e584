"""What differs between the kinds of model that give classes to images. Other code never asks which it has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ap2zoo.calibration.evidence import Promise
from ap2zoo.calibration.head import Head, HeadInputs
from ap2zoo.likelihood import Likelihood


class Task(NamedTuple):
    """The outputs have the names that replies give them. On symbols they record the graphs."""

    name: str  # that of its twin in ap2serve
    likelihood: Likelihood
    ap1_outputs: Callable[[Tensor], dict[str, Tensor]]  # from logits that are divided by the temperature
    ap2_outputs: Callable[[HeadInputs, Head | None, Tensor], dict[str, Tensor]]  # the last is the temperature
    promises: Sequence[Promise]
    several_labels: bool = False  # whether an image may have them, or none
