"""The one table that gives each kind of node its AP1, AP2 and sampling rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ap2zoo.moments.affine import UNCORRECTED, Correction
from ap2zoo.moments.base import Moments


class Layer(NamedTuple):
    """A node with its tensors looked up: all that a rule sees besides its inputs."""

    attributes: dict[str, Any]
    weights: dict[str, Tensor]
    shape: tuple[int, ...]
    site: int  # the node's position, which keys its noise
    correction: Correction = UNCORRECTED
    factorised: bool = False
    training: bool = False
    paper: bool = False  # the printed approximations, where the default is another


class Sampler(Protocol):
    """Where samples get their noise: torch's generator, or the keyed ops of an exported graph."""

    def dropout(self, x: Tensor, rate: float, mask_shape: Sequence[int], site: int) -> Tensor: ...

    def normal(self, like: Tensor, site: int, shape: Sequence[int] | None = None) -> Tensor:
        """Standard normal noise for each row of `like`, in `shape` or else in the row's own."""


@dataclass(frozen=True)
class Rule:
    """Rules are plain torch code. Export runs the same code on symbols, which record ONNX nodes."""

    plain: Callable[..., Tensor]  # (layer, *tensors)
    moments: Callable[..., Moments]  # (layer, *moments); called only if some input has a variance
    sample: Callable[..., Tensor] | None = None  # (layer, sampler, *tensors); only for sources of noise
    # For rules that sum over units: (layer, *moments) -> the correction that changes nothing.
    neutral_correction: Callable[..., Correction] | None = None


RULES: dict[str, Rule] = {}
