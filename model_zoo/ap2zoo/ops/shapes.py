"""Ops that only move values. The tracer has checked that the batch is still the result's first axis."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Shape, Step, UnsupportedError, Value, Weight, converts, image_axis, reshaped
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.op import OPS, Layer, Moving, Op
from ap2zoo.ir.symbols import Recorder
from ap2zoo.ir.translations import translates
from ap2zoo.moments import combining
from ap2zoo.moments.base import Moments, sliced

_TO_THE_END = 2**62


@converts("flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten", "_unsafe_view")
def _reshape(input: Value, **_: Any) -> Step:
    return Step("reshape", [input])


@converts("view_as", "reshape_as")
def _reshape_as(input: Value, other: Value) -> Step:
    return _reshape(input)


@converts("contiguous", "clone", "detach", "alias", "to", "_to_copy", "type_as")
def _identity(input: Value, other: Value | Weight | None = None, **_: Any) -> Value:
    """The tracer has also checked that the result is float32."""
    return input


@converts("permute")
def _permute(input: Value, dims: list[int]) -> Step:
    return Step("permute", [input], {"order": [dim % len(dims) for dim in dims]})


@converts("transpose")
def _transpose(input: Value, dim0: int, dim1: int) -> Step:
    order = list(range(len(input.shape) + 1))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(input, order)


@converts("expand", "expand_as")
def _expand(input: Value, result: Shape, other: Value | None = None, **_: Any) -> Step | Value:
    return input if input.shape == result else Step("expand", [input])


@converts("cat", "concat", "concatenate")
def _cat(tensors: list[Value], dim: int) -> Step | Value:
    if len(tensors) == 1:
        return tensors[0]
    return Step("concatenate", tensors, {"axis": image_axis(dim, len(tensors[0].shape) + 1)})


@converts("stack")
def _stack(tensors: list[Value], dim: int, result: Shape) -> Step:
    axis = image_axis(dim, len(result) + 1)
    layer = (*result[: axis - 1], 1, *result[axis:])
    return Step("concatenate", [reshaped(part, layer) for part in tensors], {"axis": axis})


@converts("pad", "constant_pad_nd")
def _pad(input: Value, pad: list[int], mode: str = "constant", value: float | None = None) -> Step | Value:
    if any(pad[2 * len(input.shape) :]):
        raise UnsupportedError("across the batch")
    if value is not None and math.isinf(value):
        value = math.copysign(1e9, value)  # as before max pooling; the rules cannot subtract infinities
    return Step("pad", [input], {"pad": list(pad), "mode": mode, "value": value}) if any(pad) else input


@converts("slice")
def _slice(input: Value | Step, dim: int, start: int | None, end: int | None, step: int = 1) -> Step | Value:
    if not start and step == 1 and (end is None or end >= _TO_THE_END):
        return input
    axis = image_axis(dim, len(input.shape) + 1)
    span = range(input.shape[axis - 1])[start:end:step]
    shape = (*input.shape[: axis - 1], len(span), *input.shape[axis:])
    return Step(
        "slice", [input], {"axis": axis, "start": span.start, "stop": span.stop, "step": step}, shape=shape
    )


@converts("select")
def _select(input: Value, dim: int, index: int) -> Step:
    return Step("reshape", [_slice(input, dim, index, index + 1 or None)])


@converts("split", "split_with_sizes", "chunk", "unbind")
def _split(input: Value, dim: int, result: list[Shape], **_: Any) -> list[Step | Value]:
    axis = image_axis(dim, len(input.shape) + 1)
    if len(result[0]) < len(input.shape):  # `unbind` drops the axis
        return [_select(input, dim, index) for index in range(len(result))]
    edges = [0, *accumulate(part[axis - 1] for part in result)]
    return [_slice(input, dim, start, end) for start, end in pairwise(edges)]


@converts("empty", "zeros", "empty_like", "zeros_like", "new_empty", "new_zeros")
def _zeros(input: Value | Weight | None = None, **_: Any) -> Step:
    return _full(fill_value=0)


@converts("ones", "ones_like", "new_ones", "full", "full_like", "new_full")
def _full(input: Value | Weight | None = None, fill_value: float = 1, **_: Any) -> Step:
    """Reads the images only for their number."""
    return Step("full", [Value(INPUT, ())], {"value": float(fill_value)}, constant=fill_value)


OPS["reshape"] = Moving(
    plain=lambda layer, x: x.reshape(-1, *layer.shape),
    moments=lambda layer, x: combining.reshape(x, layer.shape),
    keeps_all=True,
)

OPS["permute"] = Moving(
    plain=lambda layer, x: x.permute(*layer.attributes["order"]),
    moments=lambda layer, x: combining.permute(x, **layer.attributes),
    keeps_all=True,
)


def _sliced(layer: Layer, x: Tensor) -> Tensor:
    return sliced(x, *(layer.attributes[name] for name in ("axis", "start", "stop", "step")))


OPS["slice"] = Moving(
    plain=_sliced,
    moments=lambda layer, x: combining.resized(x, _sliced(layer, x.mean), _sliced(layer, x.variance)),
    keeps_all=False,
)


def _pad_moments(layer: Layer, x: Moments) -> Moments:
    variance = F.pad(x.variance_or_zero(), layer.attributes["pad"], layer.attributes["mode"])
    return combining.resized(x, F.pad(x.mean, **layer.attributes), variance)


def _filled(layer: Layer, x: Tensor) -> Tensor:
    one_each = x[(slice(None), *[slice(1)] * (x.ndim - 1))].reshape(-1, *[1] * len(layer.shape))
    level: Tensor = torch.zeros_like(one_each) + layer.attributes["value"]
    return level.expand(-1, *layer.shape)


# Not `Moving`, since they repeat units, add constant ones or have several inputs.
_copying = partial(Op, steps=False, trainable=False)
OPS["pad"] = _copying(plain=lambda layer, x: F.pad(x, **layer.attributes), moments=_pad_moments)
OPS["full"] = _copying(plain=_filled, moments=lambda layer, x: Moments(_filled(layer, x.mean)))
OPS["expand"] = _copying(
    plain=lambda layer, x: x.expand(-1, *layer.shape),
    moments=lambda layer, x: combining.expand(x, layer.shape),
)
OPS["concatenate"] = _copying(
    plain=lambda layer, *parts: torch.cat(parts, layer.attributes["axis"]),
    moments=lambda layer, *parts: combining.concatenate(parts, **layer.attributes),
)


@translates("getitem")
def _slices_onnx(onnx: Recorder, x: Tensor, slices: Sequence[slice]) -> str:
    starts = [part.start or 0 for part in slices]
    ends = [_TO_THE_END if part.stop is None else part.stop for part in slices]
    return onnx.op("Slice", x, starts, ends, list(range(len(slices))), [part.step or 1 for part in slices])


@translates("pad")
def _pad_onnx(
    onnx: Recorder, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = 0
) -> str:
    unpadded = [0] * (x.ndim - len(pad) // 2)
    pads = [*unpadded, *pad[-2::-2], *unpadded, *pad[::-2]]
    return onnx.op("Pad", x, pads, value or 0, mode={"replicate": "edge", "circular": "wrap"}.get(mode, mode))
