"""Steps, argmax, softmax, and the stochastic units that they make. A comparison counts as ones and zeros."""

from collections.abc import Callable
from dataclasses import replace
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
    scaled,
)
from ap2zoo.ir.op import OPS, Elementwise, Layer, Noise, Op, RandomSource
from ap2zoo.moments import categorical
from ap2zoo.moments.activations import normal_cdf
from ap2zoo.moments.base import Moments
from ap2zoo.ops.arithmetic import Operand, subtract

_LEAST_UNIFORM = 1e-7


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
def _argmax(input: Value, dim: int | None, keepdim: bool) -> Argmax:
    return Argmax(input, image_axis(dim or 0, len(input.shape) + 1), keepdim)


def _indicator(winners: Argmax) -> Step:
    return Step("argmax", [winners.among], {"axis": winners.axis}, shape=winners.among.shape)


@converts("one_hot")
def _one_hot(input: Argmax, num_classes: int) -> Step:
    """torch puts the classes last."""
    if num_classes != input.among.shape[input.axis - 1]:
        raise UnsupportedError("num_classes must be the number of units that were compared")
    order = [*(axis for axis in range(len(input.among.shape) + 1) if axis != input.axis), input.axis]
    shape = tuple(input.among.shape[axis - 1] for axis in order[1:])
    return Step("reshape", [Step("permute", [_indicator(input)], {"order": order}, shape=shape)])


@converts("scatter")
def _scatter(input: Value, dim: int, index: Argmax, **source: Any) -> Step:
    in_its_place = (input.shape, dim % (len(input.shape) + 1), True) == (index.among.shape, *index[1:])
    if not in_its_place or input.constant != 0 or source != {"value": 1}:
        raise UnsupportedError("other than of a 1 into zeros, at an argmax with keepdim")
    return _indicator(index)


@converts("categorical")
def _categorical(input: Value, dim: int) -> Step:
    return Step("categorical", [input], {"axis": image_axis(dim, len(input.shape) + 1)})


def _stepped(x: Tensor, at_zero: float) -> Tensor:
    return (x.sign() + at_zero).clamp(0, 1)


def _winner(x: Tensor, axis: int) -> Tensor:
    """Of equal units the first wins, as in torch."""

    def largest(values: Tensor) -> Tensor:
        return _stepped(values - values.amax(axis, keepdim=True), 1.0)

    ranks = torch.arange(x.shape[axis], 0, -1, dtype=x.dtype, device=x.device)
    return largest(largest(x) * ranks.reshape(-1, *[1] * (x.ndim - axis - 1)))


OPS["heaviside"] = Elementwise(
    plain=lambda layer, x: _stepped(x, **layer.attributes),
    moments=lambda layer, x: categorical.heaviside(x, **layer.attributes, paper=layer.paper),
    rising=lambda node: False,
    passes_masks=False,
    ends_layer=False,
    steps=True,
)

OPS["argmax"] = Op(
    plain=lambda layer, x: _winner(x, **layer.attributes),
    moments=lambda layer, x: categorical.argmax(x, **layer.attributes, paper=layer.paper),
    steps=True,
    trainable=False,
)

OPS["softmax"] = Op(
    plain=lambda layer, x: x.softmax(layer.attributes["axis"]),
    moments=lambda layer, x: categorical.softmax(x, **layer.attributes, paper=layer.paper),
    steps=False,
    trainable=False,
)


def _uniform(layer: Layer, sampler: RandomSource, like: Tensor) -> Tensor:
    return normal_cdf(sampler.normal(like, layer.site)).clamp(_LEAST_UNIFORM, 1 - _LEAST_UNIFORM)


# Its input is the probability of a 1. After a sigmoid, it is the paper's step with logistic noise.
OPS["bernoulli"] = Noise(
    plain=lambda layer, p: p.clamp(0, 1),
    moments=lambda layer, p: categorical.binary(Moments(p.mean), p.mean.clamp(0, 1)),
    sample=lambda layer, sampler, p: _stepped(p - _uniform(layer, sampler, p), 0.0),
    describe=lambda node: "stochastic binary units",
    steps=True,
    trainable=False,
)

# Its input is logits, and it gives a one-hot draw from their softmax.
OPS["categorical"] = Noise(
    plain=OPS["softmax"].plain,
    moments=lambda layer, x: categorical.argmax(
        categorical.with_gumbel_noise(Moments(x.mean, x.variance)), **layer.attributes, paper=layer.paper
    ),
    sample=lambda layer, sampler, x: _winner(
        x - (-_uniform(layer, sampler, x).log()).log(), **layer.attributes
    ),
    describe=lambda node: "stochastic one-hot units",
    steps=True,
    trainable=False,
)
