"""Linear layers and convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Step, UnsupportedError, Value, Weight, converts, pair, require_image
from ap2zoo.ir.op import OPS, Layer, Weighted
from ap2zoo.ir.symbols import Recorder
from ap2zoo.ir.translations import translates
from ap2zoo.moments import affine
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments


def _weight_and_bias(layer: Layer) -> tuple[Tensor, Tensor | None]:
    return layer.weights["weight"], layer.weights.get("bias")


def _neutral_correction(layer: Layer, x: Moments) -> Correction:
    outputs, inputs, *kernel = layer.weights["weight"].shape
    coherence = torch.full((inputs,), x.coherence) if max(kernel, default=1) > 1 else None
    if channels := affine.coherent_channels(x):
        coherence = torch.full((channels.number,), x.coherence)
    return Correction(torch.ones(inputs), torch.ones(outputs), torch.zeros(outputs), coherence)


@converts("linear")
def _linear(input: Value, weight: Weight, bias: Weight | None) -> Step:
    if weight.tensor.ndim != 2:
        raise UnsupportedError("its weight is not a matrix")
    return Step("linear", [input], {}, {"weight": weight, "bias": bias})


@converts("matmul", "bmm")
def _matmul(input: Value, other: Value | Weight | None = None, mat2: Value | None = None) -> Step:
    other = other or mat2
    if not isinstance(other, Weight):
        if other is None or not len(input.shape) == len(other.shape) > 1:
            raise UnsupportedError("across the batch")
        return Step("product", [input, other])
    return _linear(input, Weight(None, other.tensor.t()) if other.tensor.ndim == 2 else other, None)


OPS["linear"] = Weighted(
    plain=lambda layer, x: F.linear(x, *_weight_and_bias(layer)),
    moments=lambda layer, x: affine.linear(x, *_weight_and_bias(layer), layer.correction),
    neutral_correction=_neutral_correction,
)


@translates("linear")
def _linear_onnx(onnx: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
    if x.ndim == 2:
        return onnx.op("Gemm", x, weight, bias, transB=1)
    # MatMul would need the weights transposed, and so a second copy of them.
    outputs, inputs = weight.shape
    product = onnx.op("Gemm", onnx.op("Reshape", x, [-1, inputs]), weight, bias, transB=1)
    return onnx.op("Reshape", product, [-1, *x.shape[1:-1], outputs])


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


OPS["conv2d"] = Weighted(
    plain=lambda layer, x: F.conv2d(x, *_weight_and_bias(layer), **layer.attributes),
    moments=lambda layer, x: affine.conv2d(
        x, *_weight_and_bias(layer), layer.correction, factorised=layer.factorised, **layer.attributes
    ),
    neutral_correction=_neutral_correction,
)


@translates("conv2d")
def _conv2d_onnx(
    onnx: Recorder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> str:
    geometry = {"strides": stride, "pads": [*padding, *padding], "dilations": dilation, "group": groups}
    return onnx.op("Conv", x, weight, bias, kernel_shape=list(weight.shape[2:]), **geometry)
