"""What a kind of node is: its rules, and the traits that passes, training and calibration ask about.

Nothing else lists ops by name. A trait has a default only in a subclass whose kind settles it, so an op
that leaves one out cannot be made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ap2zoo.ir.network import Node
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


class Work(NamedTuple):
    multiply_adds: int
    held_values: int  # in its largest tensor other than the result


class RandomSource(Protocol):
    """Where samples get their noise: torch's generator, or the keyed ops of an exported graph."""

    def dropout(self, x: Tensor, rate: float, mask_shape: Sequence[int], site: int) -> Tensor: ...

    def normal(self, like: Tensor, site: int, shape: Sequence[int] | None = None) -> Tensor:
        """Standard normal noise for each row of `like`, in `shape` or else in the row's own."""


@dataclass(frozen=True, kw_only=True)
class Op:
    """Rules are plain torch code. Export runs the same code on symbols, which record ONNX nodes."""

    plain: Callable[..., Tensor]  # (layer, *tensors)
    moments: Callable[..., Moments]  # (layer, *moments); called only if some input has a variance
    steps: bool  # its output jumps, so rounding can make two correct runtimes differ on a rare image
    trainable: bool  # training may change its weights
    # For rules that sum over units: (layer, *moments) -> the correction that changes nothing.
    neutral_correction: Callable[..., Correction] | None = None
    levelled: bool = False  # that correction is read off the node's own samples, and not fitted to the logits
    # For ops that multiply their inputs as matrices: (*their shapes) -> what that takes for one image.
    work: Callable[..., Work] | None = None


@dataclass(frozen=True, kw_only=True)
class Elementwise(Op):
    """Each unit follows from the same unit of the inputs, so a chain of these can be integrated as one."""

    rising: Callable[[Node], bool]  # a max pool after it moves in front; f must never fall
    passes_masks: bool  # dropout before it moves behind; f(cx) = c·f(x) for c ≥ 0
    ends_layer: bool  # a hidden layer's activation, after which fine-tuning puts dropout
    trainable: bool = True  # its weights, if any, are slopes, factors or offsets


@dataclass(frozen=True, kw_only=True)
class Weighted(Op):
    """A linear map of one input. Its weight `weight` has a row for each output channel."""

    steps: bool = False
    trainable: bool = True


@dataclass(frozen=True, kw_only=True)
class Pooling(Op):
    """Pools each channel of an image alone, so a channel's mask passes through it."""

    steps: bool = False
    trainable: bool = False


@dataclass(frozen=True, kw_only=True)
class Moving(Op):
    """Each unit is a different unit of its one input, unchanged."""

    keeps_all: bool
    steps: bool = False
    trainable: bool = False


@dataclass(frozen=True, kw_only=True)
class Noise(Op):
    """A source of noise. `plain` gives its mean, and `moments` is called even if no input has a variance."""

    sample: Callable[..., Tensor]  # (layer, sampler, *tensors)
    describe: Callable[[Node], str]  # for the user, such as "dropout at rate 0.2"


OPS: dict[str, Op] = {}  # by the name in network.json; importing `ap2zoo` fills it from `ap2zoo.ops`
