"""Batch, layer, group and instance norm."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Step, UnsupportedError, Value, Weight, converts, reshaped
from ap2zoo.ir.op import OPS, Layer, Op
from ap2zoo.ir.symbols import Recorder
from ap2zoo.ir.translations import translates
from ap2zoo.moments import affine
from ap2zoo.moments.base import Moments

_MOMENTUM = 0.1


@converts("batch_norm")
def _batch_norm(input: Value, eps: float, **arguments: Any) -> Step:
    if arguments["running_mean"] is None:
        raise UnsupportedError("no running statistics")
    weights = {
        "weight": arguments["weight"] or torch.ones(input.shape[0]),
        "bias": arguments["bias"] or torch.zeros(input.shape[0]),
        "running_mean": arguments["running_mean"],
        "running_var": arguments["running_var"],
    }
    return Step("batch_norm", [input], {"eps": eps}, weights)


def _batch_norm_plain(layer: Layer, x: Tensor) -> Tensor:
    arguments: dict[str, Any] = {**layer.weights, **layer.attributes}
    return F.batch_norm(x, **arguments, training=layer.training, momentum=_MOMENTUM)


def _batch_norm_moments(layer: Layer, x: Moments) -> Moments:
    weights = layer.weights
    centre, spread = weights["running_mean"], weights["running_var"]
    if layer.training:
        centre, spread = affine.batch_statistics(x.map(lambda values: values.to(centre.dtype)))
        weights["running_mean"].lerp_(centre.detach(), _MOMENTUM)
        weights["running_var"].lerp_(spread.detach(), _MOMENTUM)
    return affine.batch_norm(x, centre, spread, weights["weight"], weights["bias"], **layer.attributes)


OPS["batch_norm"] = Op(plain=_batch_norm_plain, moments=_batch_norm_moments, steps=False, trainable=True)


@translates("batch_norm")
def _batch_norm_onnx(
    onnx: Recorder, x: Tensor, running_mean: Tensor, running_var: Tensor, **rest: Any
) -> str:
    inputs = (x, rest["weight"], rest["bias"], running_mean, running_var)
    return onnx.op("BatchNormalization", *inputs, epsilon=float(rest["eps"]))


@converts("layer_norm")
def _layer_norm(
    input: Value | Step, normalized_shape: list[int], eps: float, **arguments: Weight | bool | None
) -> Step:
    weight, bias = arguments.get("weight"), arguments.get("bias")
    weights = {
        "weight": weight if isinstance(weight, Weight) else torch.ones(normalized_shape),
        "bias": bias if isinstance(bias, Weight) else torch.zeros(normalized_shape),
    }
    return Step("layer_norm", [input], {"eps": eps}, dict(weights))


@converts("group_norm")
def _group_norm(
    input: Value, num_groups: int, weight: Weight | None, bias: Weight | None, eps: float, **_: Any
) -> Step:
    units = math.prod(input.shape) // num_groups
    groups = reshaped(input, (num_groups, units))
    normalised = reshaped(replace(_layer_norm(groups, [units], eps), shape=groups.shape), input.shape)
    per_channel = (-1, *[1] * (len(input.shape) - 1))
    terms = {role: w.tensor.reshape(per_channel) for role, w in (("factor", weight), ("offset", bias)) if w}
    return Step("scale", [normalised], {}, dict(terms)) if terms else normalised


@converts("instance_norm")
def _instance_norm(input: Value, use_input_stats: bool, **arguments: Any) -> Step:
    if use_input_stats:
        return _group_norm(input, input.shape[0], **arguments)
    return _batch_norm(input, **arguments)


def _layer_norm_moments(x: Moments, weight: Tensor, bias: Tensor, *, eps: float) -> Moments:
    """Normalises over the last axes, as many as `weight` has.

    Noise widens the spread that divides the units. The variance goes through the Jacobian of y = (x − m)/s,
    which is (δᵢⱼ − (1 + yᵢyⱼ)/n) / s.
    """
    axes, count = list(range(-weight.ndim, 0)), math.prod(weight.shape)

    def average(values: Tensor) -> Tensor:
        return values.mean(axes, keepdim=True)

    variance = x.variance_or_zero()
    centred, noise = x.mean - average(x.mean), average(variance)
    precision = (average(centred.square()) + noise * (1 - 1 / count) + eps).reciprocal()
    y = centred * precision.sqrt()
    squares = y.square()
    through_others = noise + y * (average(variance * y) * 2) + squares * average(variance * squares)
    variance = variance + (through_others - variance * (squares + 1) * 2) / count
    return x.with_values(y * weight + bias, variance.clamp_min(0) * precision * weight.square())


OPS["layer_norm"] = Op(
    plain=lambda layer, x: F.layer_norm(
        x, layer.weights["weight"].shape, layer.weights["weight"], layer.weights["bias"], **layer.attributes
    ),
    moments=lambda layer, x: _layer_norm_moments(x, **layer.weights, **layer.attributes),
    steps=False,
    trainable=True,
)


@translates("layer_norm")
def _layer_norm_onnx(onnx: Recorder, x: Tensor, normalized_shape: Sequence[int], **rest: Any) -> str:
    settings = {"axis": -len(normalized_shape), "epsilon": float(rest["eps"])}
    return onnx.op("LayerNormalization", x, rest["weight"], rest["bias"], **settings)
