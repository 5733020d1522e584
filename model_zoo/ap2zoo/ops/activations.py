"""Curved activations: gated ones, f(x) = x·G(x), in closed form, and the others by quadrature."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.converters import Step, Value, converts, converts_as_is, scaled
from ap2zoo.ir.op import OPS, Elementwise, Layer, Op
from ap2zoo.ir.translations import TRANSLATIONS
from ap2zoo.moments.activations import floored_std, integrate, normal_cdf, normal_pdf
from ap2zoo.moments.base import Moments, fused
from ap2zoo.moments.categorical import logistic_sigmoid_mean

_FARTHEST = 8.0  # standard deviations
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _curve(
    function: Callable[..., Tensor],
    moments: Callable[..., Moments] | None = None,
    *,
    rising: bool,
    ends_layer: bool,
) -> Op:
    """`function` takes the node's attributes as keywords. With no `moments`, it is integrated."""
    return Elementwise(
        plain=lambda layer, x: function(x, **layer.attributes),
        moments=moments or (lambda layer, x: integrate(partial(function, **layer.attributes), x)),
        rising=lambda node: rising,
        passes_masks=False,
        ends_layer=ends_layer,
        steps=False,
    )


def _gated(x: Moments, std: Tensor, gate: Tensor, first: Tensor, second: Tensor, third: Tensor) -> Moments:
    """f(x) = x·G(x), given σᵏ·E G⁽ᵏ⁾ for k up to 3.

    The mean is Stein's identity. The variance is the Hermite series Σ (σᵏ·E f⁽ᵏ⁾)² / k!, up to k = 2.
    """
    linear = std * (gate + second) + x.mean * first
    quadratic = std * (first * 2 + third) + x.mean * second
    return x.with_values(x.mean * gate + std * first, linear.square() + quadratic.square() / 2)


@converts("gelu")
def _gelu(input: Value, approximate: str) -> Step:
    return Step("gelu", [input], {"approximate": approximate})


@fused("Gelu")
def _gelu_formula(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """`_gated` in short. The gate Φ(x) has the mean Φ(h), with h = μ/s and s² = 1 + σ²."""
    narrowing = (variance + 1).reciprocal()
    sharpness = narrowing.sqrt()
    h = (mean * sharpness).clamp(-_FARTHEST, _FARTHEST)
    gate, density = normal_cdf(h), normal_pdf(h)
    slope, bend = gate + h * density * narrowing, density * sharpness * (1 + narrowing * (1 - h.square()))
    return mean * gate + variance * density * sharpness, variance * (
        slope.square() + variance * bend.square() / 2
    )


def _gelu_moments(layer: Layer, x: Moments) -> Moments:
    return x.with_values(*_gelu_formula(x.mean, x.variance))


# The tanh form of GELU stays within 0.0005 of the exact one, so both take the same moments.
OPS["gelu"] = _curve(F.gelu, _gelu_moments, rising=False, ends_layer=True)
TRANSLATIONS["gelu"] = lambda onnx, x, approximate="none": onnx.op("Gelu", x, approximate=approximate)


def _silu_moments(layer: Layer, x: Moments) -> Moments:
    """The gate S(x) has a mean close to S(μ/s), with s² = 1 + πσ²/8."""
    std, sharpness = floored_std(x), (x.variance_or_zero() * (math.pi / 8) + 1).rsqrt()
    gate, ratio = (x.mean * sharpness).sigmoid(), std * sharpness
    slope = gate * (1 - gate)
    first = slope * ratio
    return _gated(
        x, std, gate, first, first * ratio * (1 - gate * 2), first * ratio.square() * (1 - slope * 6)
    )


converts_as_is("silu")
OPS["silu"] = _curve(F.silu, _silu_moments, rising=False, ends_layer=True)
TRANSLATIONS["silu"] = lambda onnx, x, inplace: onnx.op("Mul", x, onnx.op("Sigmoid", x))


def _hardswish_moments(layer: Layer, x: Moments) -> Moments:
    """The gate is (ReLU(x + 3) − ReLU(x − 3)) / 6."""
    std = floored_std(x)
    a, b = (((x.mean + edge) / std).clamp(-_FARTHEST, _FARTHEST) for edge in (3, -3))
    below, above, pdf_a, pdf_b, unit = normal_cdf(a), normal_cdf(b), normal_pdf(a), normal_pdf(b), std / 6
    inside, second = below - above, (pdf_a - pdf_b) * unit
    gate = inside * x.mean / 6 + (below + above) / 2 + second
    return _gated(x, std, gate, inside * unit, second, (b * pdf_b - a * pdf_a) * unit)


converts_as_is("hardswish")
OPS["hardswish"] = _curve(F.hardswish, _hardswish_moments, rising=False, ends_layer=True)
TRANSLATIONS["hardswish"] = lambda onnx, x, inplace=False: onnx.op("HardSwish", x)


def _sigmoid_moments(layer: Layer, x: Moments) -> Moments:
    integrated = integrate(torch.sigmoid, x)
    return integrated._replace(mean=logistic_sigmoid_mean(x)) if layer.paper else integrated


converts_as_is("sigmoid")
OPS["sigmoid"] = _curve(torch.sigmoid, _sigmoid_moments, rising=True, ends_layer=False)

converts_as_is("tanh")
OPS["tanh"] = _curve(torch.tanh, rising=True, ends_layer=False)


@converts("elu")
def _elu(input: Value, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> Step | Value:
    attributes = {"alpha": float(alpha * input_scale)}
    return scaled(
        Step("elu", [scaled(input, input_scale)], attributes, shape=input.shape), scale / input_scale
    )


@converts("selu")
def _selu(input: Value) -> Step | Value:
    return _elu(input, _SELU_ALPHA, _SELU_SCALE)


OPS["elu"] = _curve(F.elu, rising=False, ends_layer=True)  # it falls if alpha is negative
TRANSLATIONS["elu"] = lambda onnx, x, alpha, inplace: onnx.op("Elu", x, alpha=float(alpha))


@converts("softplus")
def _softplus(input: Value, beta: float, threshold: float) -> Step | Value:
    """`threshold` only guards against overflow."""
    return scaled(Step("softplus", [scaled(input, beta)], shape=input.shape), 1 / beta)


OPS["softplus"] = _curve(F.softplus, rising=True, ends_layer=False)
TRANSLATIONS["softplus"] = lambda onnx, x: onnx.op("Softplus", x)
