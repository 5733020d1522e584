"""The table of converters. Their annotations say which arguments may be images, and which weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar, get_args, get_type_hints

from ap2zoo.frontends.pytorch.values import BatchSize, Shape, Step, UnsupportedError, Value, Weight, Winners

# A converter that returns a Value declares the op to be exactly the identity on it. One for an op with
# several results returns a list, with None for those that have no rule.
Converted = Step | Value | Winners | Sequence[Step | Value | Winners | None]
CONVERTERS: dict[str, Callable[..., Converted]] = {}

_Converter = TypeVar("_Converter", bound=Callable[..., Converted])
_COMPLAINTS = {
    Value: "depends on the image",
    Weight: "is a constant tensor",
    BatchSize: "depends on the batch",
    Winners: "is the indices of a maximum",
}


def converts(*aten_names: str) -> Callable[[_Converter], _Converter]:
    """A converter with a parameter `result` also gets the shape of the op's result."""

    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(aten_names, converter))
        return converter

    return register


def convert(op: str, arguments: dict[str, Any], result: Shape) -> Converted:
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
