"""Steps, argmax and softmax. A comparison's result counts as ones and zeros."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ap2zoo.frontends.pytorch.converters.arithmetic import Operand, subtract
from ap2zoo.frontends.pytorch.converters.table import converts
from ap2zoo.frontends.pytorch.values import (
    Shape,
    Step,
    UnsupportedError,
    Value,
    Weight,
    Winners,
    image_axis,
    scaled,
)


def _step(x: Value | Step, at_zero: float) -> Step:
    return Step("heaviside", [x], {"at_zero": at_zero}, shape=x.shape)


def _comparison(side: int, at_zero: float) -> Callable[..., Step]:
    def converter(input: Operand, other: Operand, result: Shape) -> Step:
        difference = replace(subtract(input, other, result), shape=result)
        return _step(scaled(difference, side), at_zero)

    return converter


for _op, _side, _at_zero in (("gt", 1, 0.0), ("ge", 1, 1.0), ("lt", -1, 0.0), ("le", -1, 1.0)):
    converts(_op)(_comparison(_side, _at_zero))


@converts("heaviside")
def _heaviside(input: Value, values: Weight | Value, result: Shape) -> Step:
    levels = values.tensor.unique().tolist() if isinstance(values, Weight) else [values.constant]
    if levels not in ([0], [0.5], [1]) or input.shape != result:
        raise UnsupportedError("its value at zero must be one number: 0, 0.5 or 1")
    return _step(input, float(levels[0]))


@converts("sign", "sgn")
def _sign(input: Value) -> Step | Value:
    return scaled(_step(input, 0.5), 2, -1)


@converts("softmax")
def _softmax(input: Value, dim: int, **_: Any) -> Step:
    return Step("softmax", [input], {"axis": image_axis(dim, len(input.shape) + 1)})


@converts("argmax")
def _argmax(input: Value, dim: int | None, keepdim: bool) -> Winners:
    return Winners(input, image_axis(dim or 0, len(input.shape) + 1), keepdim)


def _indicator(winners: Winners) -> Step:
    return Step("argmax", [winners.among], {"axis": winners.axis}, shape=winners.among.shape)


@converts("one_hot")
def _one_hot(input: Winners, num_classes: int) -> Step:
    """torch puts the classes last."""
    if num_classes != input.among.shape[input.axis - 1]:
        raise UnsupportedError("num_classes must be the number of units that were compared")
    order = [*(axis for axis in range(len(input.among.shape) + 1) if axis != input.axis), input.axis]
    shape = tuple(input.among.shape[axis - 1] for axis in order[1:])
    return Step("reshape", [Step("permute", [_indicator(input)], {"order": order}, shape=shape)])


@converts("scatter")
def _scatter(input: Value, dim: int, index: Winners, **source: Any) -> Step:
    in_its_place = (input.shape, dim % (len(input.shape) + 1), True) == (index.among.shape, *index[1:])
    if not in_its_place or input.constant != 0 or source != {"value": 1}:
        raise UnsupportedError("other than of a 1 into zeros, at an argmax with keepdim")
    return _indicator(index)
