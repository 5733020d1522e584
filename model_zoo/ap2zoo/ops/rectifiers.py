"""Activations made of straight pieces. Their moments follow exactly from ReLU's."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Step, Value, Weight, converts, converts_as_is
from ap2zoo.ir.op import OPS, Elementwise, Layer
from ap2zoo.ir.translations import TRANSLATIONS
from ap2zoo.moments.base import Moments, per_channel
from ap2zoo.moments.combining import scale
from ap2zoo.moments.maxima import leaky_relu
from ap2zoo.moments.printed import shortcut_leaky_relu

_relu_like = partial(Elementwise, passes_masks=True, ends_layer=True, steps=False)
_clipping = partial(Elementwise, rising=lambda _: True, passes_masks=False, steps=False)


@converts("relu", "leaky_relu")
def _leaky_relu(input: Value, negative_slope: float = 0.0) -> Step:
    return Step("leaky_relu", [input], {"alpha": float(negative_slope)})


@converts("abs")
def _abs(input: Value) -> Step:
    return _leaky_relu(input, -1.0)


def _leaky_relu_plain(layer: Layer, x: Tensor) -> Tensor:
    alpha = layer.attributes["alpha"]
    return F.leaky_relu(x, alpha) if alpha else torch.relu(x)


def _leaky_relu_moments(layer: Layer, x: Moments) -> Moments:
    alpha = layer.attributes["alpha"]
    return shortcut_leaky_relu(x, alpha) if layer.paper else leaky_relu(x, alpha)


OPS["leaky_relu"] = _relu_like(
    plain=_leaky_relu_plain, moments=_leaky_relu_moments, rising=lambda node: node.attributes["alpha"] >= 0
)


@converts("prelu")
def _prelu(input: Value, weight: Weight) -> Step:
    if weight.tensor.numel() == 1:
        return _leaky_relu(input, float(weight.tensor))
    return Step("prelu", [input], {}, {"weight": weight})


def _prelu_moments(layer: Layer, x: Moments) -> Moments:
    """Exact: αx + (1 − α)·r with r = ReLU(x), where Cov(r, x) = E r² − μ·E r."""
    slope = per_channel(layer.weights["weight"], x.mean)
    if layer.paper:
        return shortcut_leaky_relu(x, slope)
    rectified, bend = leaky_relu(x), 1 - slope
    variance = (
        rectified.variance_or_zero() * (1 - slope.square())
        + x.variance_or_zero() * slope.square()
        + rectified.mean * (rectified.mean - x.mean) * (2 * slope * bend)
    )
    return x.with_values(rectified.mean * bend + x.mean * slope, variance.clamp_min(0))


OPS["prelu"] = _relu_like(
    plain=lambda layer, x: F.prelu(x, layer.weights["weight"]), moments=_prelu_moments, rising=lambda _: False
)


@converts("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(input: Value, min: float | None = None, max: float | None = None) -> Step | Value:
    low, high = (None if bound is None or math.isinf(bound) else float(bound) for bound in (min, max))
    return input if low is None and high is None else Step("clip", [input], {"low": low, "high": high})


@converts("hardtanh", "relu6")
def _hardtanh(input: Value, min_val: float = 0.0, max_val: float = 6.0) -> Step | Value:
    return _clamp(input, min_val, max_val)


def _clip(x: Moments, low: float | None, high: float | None) -> Moments:
    """Exact: a difference of two ReLUs. The mean is mirrored to the lower half, which keeps the second small."""
    if low is None or high is None:
        side, bound = (1.0, low or 0.0) if high is None else (-1.0, high)
        return scale(leaky_relu(scale(x, side, -side * bound)), side, bound)
    centre, half = (low + high) / 2, (high - low) / 2
    offset = x.mean - centre
    distance = offset.abs()
    rising = leaky_relu(x.with_values(half - distance, x.variance))
    excess = leaky_relu(x.with_values(-half - distance, x.variance))
    room = excess.mean - rising.mean + half  # how far the mean lies from the centre
    variance = rising.variance_or_zero() - excess.variance_or_zero() - excess.mean * (room + half) * 2
    return x.with_values(offset.sign() * room + centre, variance.clamp_min(0))


OPS["clip"] = _clipping(
    plain=lambda layer, x: x.clamp(layer.attributes["low"], layer.attributes["high"]),
    moments=lambda layer, x: _clip(x, **layer.attributes),
    ends_layer=True,
)

converts_as_is("hardsigmoid")
OPS["hardsigmoid"] = _clipping(
    plain=lambda layer, x: F.hardsigmoid(x),
    moments=lambda layer, x: _clip(scale(x, 1 / 6, 0.5), 0.0, 1.0),
    ends_layer=False,
)

TRANSLATIONS.update(
    leaky_relu=lambda onnx, x, negative_slope, inplace: onnx.op("LeakyRelu", x, alpha=float(negative_slope)),
    prelu=lambda onnx, x, slope: onnx.op("PRelu", x, onnx.op("Reshape", slope, [-1, *[1] * (x.ndim - 2)])),
    hardsigmoid=lambda onnx, x, inplace=False: onnx.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
)
