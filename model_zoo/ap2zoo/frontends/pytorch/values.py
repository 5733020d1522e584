"""What converters take and give.

A converter gets an op's arguments by their ATen names: a `Value` for what depends on the image, a `Weight`
for a constant tensor. Modules, functional calls, methods and in-place forms all arrive as the same op.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

Shape = tuple[int, ...]  # of one image: without the batch axis


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape
    constant: float | None = None  # set where every unit holds this number, as after `full_like`


@dataclass(frozen=True)
class Weight:
    key: str | None  # None for one computed from other weights
    tensor: Tensor


class Winners(NamedTuple):
    """The indices of a maximum. They have a rule only once they are made one-hot."""

    among: Value
    axis: int
    keepdim: bool


class BatchSize:
    """A number that depends on the size of the batch."""


@dataclass(frozen=True)
class Step:
    """A node still to be named. Only a step that feeds another needs to give its shape."""

    op: str
    inputs: Sequence["Value | Step"]
    attributes: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Weight | Tensor | None] = field(default_factory=dict)
    shape: Shape = ()
    constant: float | None = None


class UnsupportedError(Exception):
    """The op has no rule, or none for these arguments. Its own arguments say which."""


def image_axis(dim: int, rank: int) -> int:
    """`dim` as a positive axis of a tensor with `rank` axes, the batch's included."""
    if dim % rank == 0:
        raise UnsupportedError("across the batch")
    return dim % rank


def reshaped(x: Value | Step, shape: Sequence[int]) -> Step:
    return Step("reshape", [x], shape=tuple(shape))


def scaled(x: Value | Step, factor: float = 1.0, offset: float = 0.0) -> Value | Step:
    if (factor, offset) == (1, 0):
        return x
    return Step("scale", [x], {"factor": float(factor), "offset": float(offset)}, shape=x.shape)
