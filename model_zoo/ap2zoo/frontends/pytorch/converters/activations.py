"""Activations."""

import math
from collections.abc import Callable

from ap2zoo.frontends.pytorch.converters.table import converts
from ap2zoo.frontends.pytorch.values import Step, Value, Weight, scaled

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _without_arguments(op: str) -> Callable[[Value], Step]:
    def converter(input: Value) -> Step:
        return Step(op, [input])

    return converter


for _op in ("silu", "sigmoid", "tanh", "hardsigmoid", "hardswish"):
    converts(_op)(_without_arguments(_op))


@converts("relu", "leaky_relu")
def _leaky_relu(input: Value, negative_slope: float = 0.0) -> Step:
    return Step("leaky_relu", [input], {"alpha": float(negative_slope)})


@converts("abs")
def _abs(input: Value) -> Step:
    return _leaky_relu(input, -1.0)


@converts("prelu")
def _prelu(input: Value, weight: Weight) -> Step:
    if weight.tensor.numel() == 1:
        return _leaky_relu(input, float(weight.tensor))
    return Step("prelu", [input], {}, {"weight": weight})


@converts("clamp", "clip", "clamp_min", "clamp_max")
def clip(input: Value, min: float | None = None, max: float | None = None) -> Step | Value:
    low, high = (None if bound is None or math.isinf(bound) else float(bound) for bound in (min, max))
    return input if low is None and high is None else Step("clip", [input], {"low": low, "high": high})


@converts("hardtanh", "relu6")
def _hardtanh(input: Value, min_val: float = 0.0, max_val: float = 6.0) -> Step | Value:
    return clip(input, min_val, max_val)


@converts("gelu")
def _gelu(input: Value, approximate: str) -> Step:
    return Step("gelu", [input], {"approximate": approximate})


@converts("elu")
def _elu(input: Value, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> Step | Value:
    attributes = {"alpha": float(alpha * input_scale)}
    return scaled(
        Step("elu", [scaled(input, input_scale)], attributes, shape=input.shape), scale / input_scale
    )


@converts("selu")
def _selu(input: Value) -> Step | Value:
    return _elu(input, _SELU_ALPHA, _SELU_SCALE)


@converts("softplus")
def _softplus(input: Value, beta: float, threshold: float) -> Step | Value:
    """`threshold` only guards against overflow."""
    return scaled(Step("softplus", [scaled(input, beta)], shape=input.shape), 1 / beta)
