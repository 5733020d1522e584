"""Dropout, and the masks and binary units that a model draws for itself, as stochastic depth does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ap2zoo.ir.converters import Shape, Step, UnsupportedError, Value, Weight, converts, scaled
from ap2zoo.ir.network import Node
from ap2zoo.ir.op import OPS, Noise
from ap2zoo.moments.noise import dropout
from ap2zoo.ops import gaussian
from ap2zoo.ops.gaussian import Normal, shared_by_pixels

CENTRED_DROPOUT = "centred_dropout"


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


def _described(node: Node) -> str:
    mask_shape, kind = tuple(node.attributes["mask_shape"]), "dropout"
    if mask_shape != node.shape:
        kind = "stochastic depth" if math.prod(mask_shape) == 1 else "channel dropout"
    return f"{kind} at rate {node.attributes['rate']:.3g}"


# `mask_shape` broadcasts over one image's units: (C, 1, 1) is channel dropout.
OPS["dropout"] = Noise(
    plain=lambda layer, x: x,
    moments=lambda layer, x: dropout(
        x, layer.attributes["rate"], shared_by_pixels=shared_by_pixels(layer, "mask_shape")
    ),
    sample=lambda layer, sampler, x: sampler.dropout(x, site=layer.site, **layer.attributes),
    describe=_described,
    steps=False,
    trainable=False,
)

# Dropout of the distance from a centre. Pictures that all look alike share most of their features' size, and
# plain dropout would drown the little that tells them apart.
OPS[CENTRED_DROPOUT] = Noise(
    plain=lambda layer, x: x - layer.weights["centre"],
    moments=lambda layer, x: dropout(
        x._replace(mean=x.mean - layer.weights["centre"]), layer.attributes["rate"]
    ),
    sample=lambda layer, sampler, x: sampler.dropout(
        x - layer.weights["centre"], site=layer.site, **layer.attributes
    ),
    describe=_described,
    steps=False,
    trainable=False,
)


@dataclass(frozen=True)
class Uniform:
    """Noise between `low` and `low` + 1."""

    low: float = 0.0
    sizes: tuple[int, ...] = ()  # of all its axes, with 1 for the batch's


@dataclass(frozen=True)
class Mask:
    """`level` with the probability `keep`, and otherwise 0."""

    keep: float
    level: float = 1.0
    sizes: tuple[int, ...] = ()


Draw = Uniform | Mask | Normal
DRAWS = ("bernoulli", "rand", "rand_like", "uniform", *gaussian.DRAWS)
_KEEPS_THE_DRAW = {
    *("to", "_to_copy", "type_as", "detach", "clone", "contiguous"),
    *("view", "reshape", "unsqueeze", "slice"),
}


def draw(op: str, arguments: dict[str, Any], result: Shape) -> Draw | Step:
    if op in gaussian.DRAWS:
        return gaussian.draw(arguments, result)
    if op != "bernoulli":
        if (arguments.get("from", 0), arguments.get("to", 1)) != (0, 1):
            raise UnsupportedError("outside 0 to 1")
        return Uniform()
    keep = arguments.get("p", arguments["input"])
    if isinstance(keep, Weight) and keep.tensor.unique().numel() == 1:
        keep = float(keep.tensor.max())
    if isinstance(keep, Value) and keep.constant is None and keep.shape == result:
        return Step("bernoulli", [keep])
    keep = keep.constant if isinstance(keep, Value) else keep
    if not isinstance(keep, int | float):
        raise UnsupportedError("with a fixed probability that differs between units")
    return Mask(keep)


def follow(op: str, arguments: dict[str, Any], result: Shape) -> Draw | Step | Value:
    """An op on a draw. A uniform one must be on the way to a mask or a binary unit."""
    match op, arguments.get("input"), arguments.get("other"):
        case _, Uniform() | Mask() | Normal(float() | int(), float() | int()) as noise, _ if (
            op in _KEEPS_THE_DRAW
        ):
            return replace(noise, sizes=())
        case _ if any(isinstance(argument, Normal) for argument in arguments.values()):
            return gaussian.follow(op, arguments, result)
        case ("lt" | "le", Uniform(0, sizes), Value() as p) | (
            "gt" | "ge",
            Value() as p,
            Uniform(0, sizes),
        ) if sizes[1:] == p.shape == result:
            return Step("bernoulli", [p])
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
    raise UnsupportedError("on random numbers; only masks, binary units and Gaussian noise have a rule")
