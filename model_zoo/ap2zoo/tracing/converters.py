"""What each ATen op becomes in a `Network`.

A converter gets the op's arguments by their ATen names: a `Value` for what depends on the image, a `Weight`
for a stored tensor. Modules, functional calls, methods and in-place forms all arrive as the same op.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]  # without the batch axis


class Weight(NamedTuple):
    key: str
    tensor: Tensor


class Step(NamedTuple):
    """A node still to be named."""

    op: str
    inputs: Sequence[Value]
    attributes: dict[str, Any]
    weights: dict[str, Weight | Tensor | None]


class UnsupportedError(Exception):
    """The op has a rule, but not with these arguments."""


# A converter that returns a Value declares the op to be exactly the identity on it.
CONVERTERS: dict[str, Callable[..., Step | Value]] = {}


def converts(*aten_names: str) -> Callable[[Callable[..., Step | Value]], Callable[..., Step | Value]]:
    def register(converter: Callable[..., Step | Value]) -> Callable[..., Step | Value]:
        CONVERTERS.update(dict.fromkeys(aten_names, converter))
        return converter

    return register


def _pair(size: Sequence[int]) -> list[int]:
    return [size[0], size[-1]]


@converts("linear")
def _linear(input: Value, weight: Weight, bias: Weight | None) -> Step:
    return Step("linear", [input], {}, {"weight": weight, "bias": bias})


@converts("conv2d")
def _conv2d(input: Value, weight: Weight, bias: Weight | None, groups: int, **geometry: Any) -> Step:
    if geometry["padding"] == "valid":
        geometry["padding"] = [0]
    elif geometry["padding"] == "same":
        dilation = _pair(geometry["dilation"])
        reach = [step * (size - 1) for step, size in zip(dilation, weight.tensor.shape[2:], strict=True)]
        if any(total % 2 for total in reach):
            raise UnsupportedError("padding='same' with an even kernel")
        geometry["padding"] = [total // 2 for total in reach]
    attributes = {name: _pair(size) for name, size in geometry.items()}
    return Step("conv2d", [input], {**attributes, "groups": groups}, {"weight": weight, "bias": bias})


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


@converts("relu", "leaky_relu")
def _leaky_relu(input: Value, negative_slope: float = 0.0) -> Step:
    return Step("leaky_relu", [input], {"alpha": float(negative_slope)}, {})


def _masked(input: Value, rate: float, mask_shape: Sequence[int]) -> Step | Value:
    if rate >= 1:
        raise UnsupportedError("a rate of 1 drops everything")
    return Step("dropout", [input], {"rate": rate, "mask_shape": list(mask_shape)}, {}) if rate else input


@converts("dropout")
def _dropout(input: Value, p: float, train: bool) -> Step | Value:
    return _masked(input, p if train else 0, input.shape)


@converts("feature_dropout")
def _channel_dropout(input: Value, p: float, train: bool) -> Step | Value:
    return _masked(input, p if train else 0, [input.shape[0], *[1] * (len(input.shape) - 1)])


def _window(kernel_size: list[int], stride: list[int], padding: list[int], ceil_mode: bool) -> dict[str, Any]:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return {**{name: _pair(size) for name, size in sizes.items()}, "ceil_mode": ceil_mode}


@converts("max_pool2d")
def _max_pool2d(input: Value, dilation: list[int], **window: Any) -> Step:
    if _pair(dilation) != [1, 1]:
        raise UnsupportedError("dilation")
    return Step("max_pool2d", [input], _window(**window), {})


@converts("avg_pool2d")
def _avg_pool2d(input: Value, count_include_pad: bool, divisor_override: int | None, **window: Any) -> Step:
    if divisor_override is not None:
        raise UnsupportedError("divisor_override")
    return Step("avg_pool2d", [input], {**_window(**window), "count_include_pad": count_include_pad}, {})


@converts("adaptive_avg_pool2d")
def _adaptive_avg_pool2d(input: Value, output_size: list[int]) -> Step:
    sizes = list(zip(input.shape[1:], output_size, strict=True))
    if any(size % count for size, count in sizes):
        raise UnsupportedError("windows of unequal size")
    kernel = [size // count for size, count in sizes]
    return _avg_pool2d(input, True, None, kernel_size=kernel, stride=kernel, padding=[0], ceil_mode=False)


@converts("flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten")
def _reshape(input: Value, **_: Any) -> Step:
    return Step("reshape", [input], {}, {})


@converts("contiguous", "clone", "detach", "alias")
def _identity(input: Value, **_: Any) -> Value:
    return input
