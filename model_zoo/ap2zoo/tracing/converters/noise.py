"""Dropout, and masks that a model draws for itself, as stochastic depth does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ap2zoo.tracing.converters.table import converts
from ap2zoo.tracing.values import Step, UnsupportedError, Value, Weight, scaled


def _masked(input: Value, rate: float, mask_shape: Sequence[int]) -> Step | Value:
    if rate >= 1:
        raise UnsupportedError("a rate of 1 drops everything")
    attributes = {"rate": rate, "mask_shape": list(mask_shape)}
    return Step("dropout", [input], attributes, shape=input.shape) if rate > 0 else input


@converts("dropout")
def _dropout(input: Value, p: float, train: bool) -> Step | Value:
    return _masked(input, p if train else 0, input.shape)


@converts("feature_dropout")
def _channel_dropout(input: Value, p: float, train: bool) -> Step | Value:
    return _masked(input, p if train else 0, [input.shape[0], *[1] * (len(input.shape) - 1)])


@dataclass(frozen=True)
class Uniform:
    """Noise between `low` and `low` + 1."""

    low: float = 0.0


@dataclass(frozen=True)
class Mask:
    """`level` with the probability `keep`, and otherwise 0."""

    keep: float
    level: float = 1.0
    sizes: tuple[int, ...] = ()  # of all its axes, with 1 for the batch's


DRAWS = ("bernoulli", "rand", "rand_like", "uniform")
_KEEPS_THE_DRAW = (
    "to",
    "_to_copy",
    "type_as",
    "view",
    "reshape",
    "unsqueeze",
    "slice",
    "detach",
    "clone",
    "contiguous",
)


def draw(op: str, arguments: dict[str, Any]) -> Uniform | Mask:
    if op != "bernoulli":
        if (arguments.get("from", 0), arguments.get("to", 1)) != (0, 1):
            raise UnsupportedError("outside 0 to 1")
        return Uniform()
    keep = arguments.get("p", arguments["input"])
    if isinstance(keep, Weight) and keep.tensor.unique().numel() == 1:
        keep = float(keep.tensor.max())
    keep = keep.constant if isinstance(keep, Value) else keep
    if not isinstance(keep, int | float):
        raise UnsupportedError("with a probability that differs between units")
    return Mask(keep)


def follow(op: str, arguments: dict[str, Any], result: tuple[int, ...]) -> Uniform | Mask | Step | Value:
    """An op on a draw. It must be on the way to multiplying the activations by a mask."""
    match op, arguments.get("input"), arguments.get("other"):
        case _, Uniform() | Mask() as noise, _ if op in _KEEPS_THE_DRAW:
            return noise
        case "add", Uniform(low), int() | float() as offset if arguments["alpha"] == 1:
            return Uniform(low + offset)
        case "floor", Uniform(low), _ if 0 < low <= 1:
            return Mask(low)
        case "lt" | "le", Uniform(low), int() | float() as edge:
            return Mask(min(edge - low, 1))
        case "gt" | "ge", Uniform(low), int() | float() as edge:
            return Mask(min(low + 1 - edge, 1))
        case "mul" | "div", Mask() as mask, int() | float() as number if number:
            return replace(mask, level=mask.level * (number if op == "mul" else 1 / number))
        case ("mul", Value() as x, Mask() as mask) | ("mul", Mask() as mask, Value() as x) if (
            x.shape == result
        ):
            mask_shape = ((1,) * len(result) + mask.sizes)[-len(result) :]
            # Rounded, so that dividing by `keep` leaves no factor of 0.9999999.
            return scaled(_masked(x, round(1 - mask.keep, 12), mask_shape), round(mask.level * mask.keep, 7))
    raise UnsupportedError("on random numbers; only masks that multiply the activations have a rule")
