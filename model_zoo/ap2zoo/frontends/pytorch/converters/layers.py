"""Layers with weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ap2zoo.frontends.pytorch.converters.table import converts
from ap2zoo.frontends.pytorch.values import Step, UnsupportedError, Value, Weight, reshaped


def pair(size: Sequence[int]) -> list[int]:
    return [size[0], size[-1]]


def require_image(input: Value) -> None:
    """With an axis fewer, torch would take the batch for the channels."""
    if len(input.shape) != 3:
        raise UnsupportedError("across the batch")


@converts("linear")
def _linear(input: Value, weight: Weight, bias: Weight | None) -> Step:
    if weight.tensor.ndim != 2:
        raise UnsupportedError("its weight is not a matrix")
    return Step("linear", [input], {}, {"weight": weight, "bias": bias})


@converts("matmul")
def _matmul(input: Value, other: Weight) -> Step:
    return _linear(input, Weight(None, other.tensor.t()) if other.tensor.ndim == 2 else other, None)


@converts("conv2d")
def _conv2d(input: Value, weight: Weight, bias: Weight | None, groups: int, **geometry: Any) -> Step:
    require_image(input)
    source: Value | Step = input
    if geometry["padding"] == "valid":
        geometry["padding"] = [0]
    elif geometry["padding"] == "same":
        dilation = pair(geometry["dilation"])
        tall, wide = (step * (size - 1) for step, size in zip(dilation, weight.tensor.shape[2:], strict=True))
        geometry["padding"] = [tall // 2, wide // 2]
        if tall % 2 or wide % 2:  # the odd pixel goes at the end
            channels, height, width = input.shape
            padding = {"pad": [0, wide % 2, 0, tall % 2], "mode": "constant", "value": 0.0}
            source = Step("pad", [input], padding, shape=(channels, height + tall % 2, width + wide % 2))
    attributes = {name: pair(size) for name, size in geometry.items()}
    return Step("conv2d", [source], {**attributes, "groups": groups}, {"weight": weight, "bias": bias})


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
