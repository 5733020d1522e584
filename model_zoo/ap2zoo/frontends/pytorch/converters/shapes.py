"""Ops that only move values. The tracer has checked that the batch is still the result's first axis."""

import math
from itertools import accumulate, pairwise
from typing import Any

from ap2zoo.frontends.pytorch.converters.table import converts
from ap2zoo.frontends.pytorch.values import Shape, Step, UnsupportedError, Value, Weight, image_axis, reshaped
from ap2zoo.ir.network import INPUT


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
    if not start and step == 1 and (end is None or end >= 2**62):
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


@converts("split", "split_with_sizes", "chunk")
def _split(
    input: Value,
    dim: int,
    split_size: int | list[int] = 0,
    split_sizes: list[int] | None = None,
    chunks: int = 0,
) -> list[Step | Value | None]:
    length = input.shape[image_axis(dim, len(input.shape) + 1) - 1]
    sizes = split_sizes or split_size or math.ceil(length / chunks)
    edges = [0, *accumulate(sizes)] if isinstance(sizes, list) else [*range(0, length, sizes), length]
    return [_slice(input, dim, start, end) for start, end in pairwise(edges)]


@converts("empty", "zeros", "empty_like", "zeros_like", "new_empty", "new_zeros")
def _zeros(input: Value | Weight | None = None, **_: Any) -> Step:
    return _full(fill_value=0)


@converts("ones", "ones_like", "new_ones", "full", "full_like", "new_full")
def _full(input: Value | Weight | None = None, fill_value: float = 1, **_: Any) -> Step:
    """Reads the images only for their number."""
    return Step("full", [Value(INPUT, ())], {"value": float(fill_value)}, constant=fill_value)
