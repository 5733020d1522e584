"""Pooling."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Step, UnsupportedError, Value, converts, pair, require_image
from ap2zoo.ir.op import OPS, Layer, Pooling
from ap2zoo.ir.symbols import Recorder
from ap2zoo.ir.translations import translates
from ap2zoo.moments import adaptive, pooling
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments


def window(
    kernel_size: Sequence[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> dict[str, Any]:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return {**{name: pair(size) for name, size in sizes.items()}, "ceil_mode": ceil_mode}


@converts("max_pool2d")
def _max_pool2d(input: Value, dilation: list[int], **sizes: Any) -> Step:
    require_image(input)
    if pair(dilation) != [1, 1]:
        raise UnsupportedError("with dilation")
    return Step("max_pool2d", [input], window(**sizes))


@converts("avg_pool2d")
def _avg_pool2d(input: Value, count_include_pad: bool, divisor_override: int | None, **sizes: Any) -> Step:
    require_image(input)
    if divisor_override is not None:
        raise UnsupportedError("with divisor_override")
    return Step("avg_pool2d", [input], {**window(**sizes), "count_include_pad": count_include_pad})


def _even_windows(input: Value, output_size: list[int]) -> dict[str, Any] | None:
    """The ordinary pooling that does the same, if there is one."""
    require_image(input)
    sizes = list(zip(input.shape[1:], pair(output_size), strict=True))
    kernel = [size // count for size, count in sizes]
    return None if any(size % count for size, count in sizes) else window(kernel, kernel, [0], False)


@converts("adaptive_avg_pool2d")
def _adaptive_avg_pool2d(input: Value, output_size: list[int]) -> Step | Value:
    even = _even_windows(input, output_size)
    if even is None:
        return Step("adaptive_avg_pool2d", [input])
    return input if even["kernel_size"] == [1, 1] else _avg_pool2d(input, True, None, **even)


@converts("adaptive_max_pool2d")
def _adaptive_max_pool2d(input: Value, output_size: list[int]) -> list[Step | Value | None]:
    even = _even_windows(input, output_size)
    return [Step("max_pool2d", [input], even) if even else Step("adaptive_max_pool2d", [input]), None]


def _neutral_correction(layer: Layer, x: Moments) -> Correction:
    channels = layer.shape[0]
    return Correction(scale_out=torch.ones(channels), coherence=torch.full((channels,), x.coherence))


OPS["max_pool2d"] = Pooling(
    plain=lambda layer, x: F.max_pool2d(x, **layer.attributes),
    moments=lambda layer, x: pooling.max_pool2d(x, **layer.attributes, paper=layer.paper),
)

OPS["avg_pool2d"] = Pooling(
    plain=lambda layer, x: F.avg_pool2d(x, **layer.attributes),
    moments=lambda layer, x: pooling.avg_pool2d(x, **layer.attributes, correction=layer.correction),
    neutral_correction=_neutral_correction,
)

OPS["adaptive_avg_pool2d"] = Pooling(
    plain=lambda layer, x: adaptive.adaptive_avg_pool2d(Moments(x), layer.shape[1:]).mean,
    moments=lambda layer, x: adaptive.adaptive_avg_pool2d(x, layer.shape[1:]),
)

OPS["adaptive_max_pool2d"] = Pooling(
    plain=lambda layer, x: adaptive.adaptive_max_pool2d(Moments(x), layer.shape[1:]).mean,
    moments=lambda layer, x: adaptive.adaptive_max_pool2d(x, layer.shape[1:]),
)


def _onnx_window(
    kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil: bool
) -> dict[str, Any]:
    return {"kernel_shape": kernel, "strides": stride, "pads": [*padding, *padding], "ceil_mode": int(ceil)}


@translates("max_pool2d")
def _max_pool2d_onnx(onnx: Recorder, x: Tensor, kernel_size: Sequence[int], **rest: Any) -> str:
    return onnx.op(
        "MaxPool", x, **_onnx_window(kernel_size, rest["stride"], rest["padding"], rest["ceil_mode"])
    )


@translates("avg_pool2d")
def _avg_pool2d_onnx(
    onnx: Recorder,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> str:
    if tuple(kernel_size) == x.shape[2:] and not any(padding):
        return onnx.op("GlobalAveragePool", x)
    window = _onnx_window(kernel_size, stride or kernel_size, padding, ceil_mode)
    return onnx.op("AveragePool", x, **window, count_include_pad=int(count_include_pad))
