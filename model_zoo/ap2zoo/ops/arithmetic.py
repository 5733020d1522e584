"""Sums, products and maxima of two, and reductions over axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ap2zoo.ir.converters import (
    Argmax,
    Shape,
    Step,
    UnsupportedError,
    Value,
    Weight,
    converts,
    image_axis,
    reshaped,
    scaled,
)
from ap2zoo.ir.op import OPS, Elementwise, Layer, Op
from ap2zoo.moments import combining, maxima
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.ops.pooling import window

Constant = Weight | float
Operand = Value | Constant


def values_of(constant: Constant) -> Any:
    return constant.tensor if isinstance(constant, Weight) else constant


def as_constant(values: Any) -> Constant:
    return Weight(None, values) if isinstance(values, Tensor) and values.numel() > 1 else float(values)


def times(constant: Constant, factor: Constant) -> Constant:
    """A factor of 1 leaves a parameter itself, with its key."""
    if 1 in (constant, factor):
        return factor if constant == 1 else constant
    return as_constant(values_of(constant) * values_of(factor))


def with_constant(x: Value | Step, role: str, constant: Constant, result: Shape) -> Step | Value:
    """`role` is `factor` or `offset`."""
    if x.shape != result:
        x = Step("expand", [x], shape=result)
    if isinstance(constant, Weight) and constant.tensor.numel() > 1:
        return Step("scale", [x], {}, {role: constant}, result)
    return scaled(x, **{role: float(values_of(constant))})


@converts("add")
def _add(input: Operand, other: Operand, result: Shape, alpha: float = 1) -> Step | Value:
    if isinstance(other, Value):
        second = scaled(other, alpha)
        if isinstance(input, Value):
            return Step("add", [input, second])
        return with_constant(second, "offset", input, result)
    assert isinstance(input, Value)
    return with_constant(input, "offset", times(other, alpha), result)


@converts("sub")
def subtract(input: Operand, other: Operand, result: Shape, alpha: float = 1) -> Step | Value:
    return _add(input, other, result, -alpha)


@converts("rsub")
def _rsub(input: Operand, other: Operand, result: Shape, alpha: float = 1) -> Step | Value:
    return _add(other, input, result, -alpha)


@converts("neg")
def _neg(input: Value) -> Step | Value:
    return scaled(input, -1)


@converts("mul", "multiply")
def _mul(input: Operand, other: Operand, result: Shape) -> Step | Value:
    if isinstance(other, Value):
        if isinstance(input, Value):
            return Step("multiply", [input, other])
        return with_constant(other, "factor", input, result)
    assert isinstance(input, Value)
    return with_constant(input, "factor", other, result)


@converts("div")
def _div(input: Value, other: Constant, result: Shape, rounding_mode: str | None = None) -> Step | Value:
    if rounding_mode or other == 0:
        raise UnsupportedError("with rounding" if rounding_mode else "by zero")
    return _mul(input, as_constant(1 / values_of(other)), result)


@converts("pow", "square")
def _pow(input: Value, exponent: float = 2) -> Step | Value:
    if exponent not in (1, 2, 3):
        raise UnsupportedError(f"with the exponent {exponent}")
    power: Step | Value = input
    for _ in range(int(exponent) - 1):
        power = Step("multiply", [power, input], shape=input.shape)
    return power


@converts("maximum")
def _maximum(input: Value, other: Value) -> Step:
    if input.shape != other.shape:
        raise UnsupportedError("with broadcasting")
    return Step("maximum", [input, other])


def _scale(layer: Layer, x: Moments) -> Moments:
    """`factor` and `offset` are numbers among the attributes, or tensors among the weights."""
    terms = {"factor": 1.0, **layer.attributes, **layer.weights}
    return combining.scale(x, terms["factor"], terms.get("offset"))


_arithmetic = partial(Elementwise, rising=lambda _: False, passes_masks=False, steps=False)


def _of_two(plain: Callable[..., Tensor], moments: Callable[..., Moments], *, ends_layer: bool) -> Op:
    return _arithmetic(
        plain=lambda _, *xy: plain(*xy), moments=lambda _, *xy: moments(*xy), ends_layer=ends_layer
    )


OPS["scale"] = _arithmetic(
    plain=lambda layer, x: _scale(layer, Moments(x)).mean, moments=_scale, ends_layer=False
)
OPS["add"] = _of_two(torch.add, combining.add, ends_layer=False)
OPS["multiply"] = _of_two(torch.mul, combining.multiply, ends_layer=True)  # a gate, or a spelt-out activation
OPS["maximum"] = _of_two(torch.maximum, maxima.maximum, ends_layer=False)


def _axes(input: Value, dim: list[int] | None) -> list[int]:
    return sorted(image_axis(axis, len(input.shape) + 1) for axis in dim or [0])


@converts("mean")
def _mean(input: Value, result: Shape, dim: list[int] | None = None, **_: Any) -> Step:
    axes = _axes(input, dim)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(input.shape, 1))
    if (len(input.shape), axes) == (3, [2, 3]):
        whole = window(input.shape[1:], [], [0], False)
        step = Step("avg_pool2d", [input], {**whole, "count_include_pad": True}, shape=kept)
    else:
        step = Step("mean", [input], {"axes": axes}, shape=kept)
    return step if kept == result else reshaped(step, result)


@converts("sum")
def _sum(input: Value, result: Shape, dim: list[int] | None = None, **_: Any) -> Step | Value:
    return scaled(_mean(input, result, dim), math.prod(input.shape) / math.prod(result))


@converts("amax")
def _amax(input: Value, dim: list[int], **_: Any) -> Step:
    """Max pooling, of a view in which the axes are an image's height."""
    first, *others = axes = _axes(input, dim)
    last = first + len(others)
    if axes[-1] != last:
        raise UnsupportedError("over axes that are not adjacent")
    parts = (input.shape[: first - 1], input.shape[first - 1 : last], input.shape[last:])
    before, length, after = map(math.prod, parts)
    column, height = reshaped(input, (before, length, after)), window([length, 1], [], [0], False)
    return Step("reshape", [Step("max_pool2d", [column], height, shape=(before, 1, after))])


@converts("max")
def _max(
    input: Value, dim: int = 0, keepdim: bool = False, other: Value | None = None
) -> Step | list[Step | Argmax]:
    if other:
        return _maximum(input, other)
    return [_amax(input, [dim]), Argmax(input, image_axis(dim, len(input.shape) + 1), keepdim)]


def _neutral_correction(layer: Layer, x: Moments) -> Correction:
    channel_axis = x.channel_axis()
    shape = [size if axis == channel_axis else 1 for axis, size in enumerate(layer.shape, 1)]
    over_pixels = channel_axis not in (None, *layer.attributes["axes"])
    return Correction(scale_out=torch.ones(shape), coherence=torch.full(shape, x.coherence * over_pixels))


# Here and in the rules for shapes, axis 0 is the batch.
OPS["mean"] = Op(
    plain=lambda layer, x: x.mean(layer.attributes["axes"], keepdim=True),
    moments=lambda layer, x: combining.average(x, layer.attributes["axes"], layer.correction),
    neutral_correction=_neutral_correction,
    steps=False,
    trainable=False,
)
