"""Converters turn calls of ATen ops into nodes. This is their table, and what they take and give.

A converter gets an op's arguments by their ATen names: a `Value` for what depends on the image, a `Weight`
for a constant tensor. Modules, functional calls, methods and in-place forms all arrive as the same op.
Its annotations say which arguments may be images, and which weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from torch import Tensor, fx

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


class Argmax(NamedTuple):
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


def pair(size: Sequence[int]) -> list[int]:
    return [size[0], size[-1]]


def require_image(input: Value) -> None:
    """With an axis fewer, torch would take the batch for the channels."""
    if len(input.shape) != 3:
        raise UnsupportedError("across the batch")


def op_name(call: fx.Node) -> str:
    """ATen's name, the same for every overload and for the in-place form."""
    return str(getattr(call.target, "__name__", call.target)).partition(".")[0].removesuffix("_")


# A converter that returns a Value declares the op to be exactly the identity on it. One for an op with
# several results returns a list, with None for those that have no rule.
Converted = Step | Value | Argmax | Sequence[Step | Value | Argmax | None]
CONVERTERS: dict[str, Callable[..., Converted]] = {}

_Converter = TypeVar("_Converter", bound=Callable[..., Converted])
_COMPLAINTS = {
    Value: "depends on the image",
    Weight: "is a constant tensor",
    BatchSize: "depends on the batch",
    Argmax: "is the indices of a maximum",
}


def converts(*aten_names: str) -> Callable[[_Converter], _Converter]:
    """A converter with a parameter `result` also gets the shape of the op's result, or a list if there are several."""

    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(aten_names, converter))
        return converter

    return register


def converts_as_is(name: str) -> None:
    """For an op of one tensor and no other arguments, which has ATen's name."""

    @converts(name)
    def converter(input: Value) -> Step:
        return Step(name, [input])


def convert(op: str, arguments: dict[str, Any], result: Shape | list[Shape]) -> Converted:
    """Arguments that the converter has no parameter for go to its `**` parameter, which takes no images."""
    converter = CONVERTERS[op]
    allowed = _allowed_kinds(converter)
    for name, argument in arguments.items():
        for item in argument if isinstance(argument, list) else [argument]:
            if type(item) in _COMPLAINTS and type(item) not in allowed.get(name, (Weight, BatchSize)):
                raise UnsupportedError(f"its {name} {_COMPLAINTS[type(item)]}")
    return converter(**arguments, **({"result": result} if "result" in allowed else {}))


@cache
def _allowed_kinds(converter: Callable[..., Converted]) -> dict[str, set[Any]]:
    def kinds(hint: Any) -> Iterator[Any]:
        yield hint
        for inner in get_args(hint):
            yield from kinds(inner)

    return {name: set(kinds(hint)) for name, hint in get_type_hints(converter).items()}
