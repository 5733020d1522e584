"""The ops of the domain `ai.ap2`, defined as ONNX functions. docs/bundles.md describes them.

The formulas keep to operators that the CUDA provider implements. It has no shifts or XOR, so the hash
is made of unsigned multiplication, addition and division.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto

from ap2serve.bundle.formulas import Float, Formula, Int, Value, as_function, op

DOMAIN = "ai.ap2"
DOMAIN_VERSION = 1
OPSET = 20

_END = 2**63 - 1  # of any axis, for a slice
_LEVELS = 2.0**24  # a draw is a whole number below this


class Layout(Enum):
    """How an op's kernel takes to tensors whose channels are stored in blocks (ap2serve/backend/blocked.py)."""

    ELEMENTWISE = auto()  # the order of the elements is nothing to it
    GIVEN_BLOCK = auto()  # it works on them if the attribute `block` tells it their size
    PLAIN = auto()  # it needs the plain layout


class CustomOp(NamedTuple):
    formula: Formula
    layout: Layout
    images: int | None = None  # how many of the first inputs have that layout, if not all do
    # Its last output is a variance, and it has kernels that also apply the depthwise convolution which follows:
    # Filtered<name> for the CPU and Plane<name> for CUDA (ap2serve/backend/fusing.py).
    filters: bool = False


def _standard_normal(a: Value) -> tuple[Value, Value]:
    """Φ(a) − ½ and the density. Past 6 standard deviations both are constant in float32, so clip `a` there."""
    z = a * 0.70710678
    return op.Erf(z) * 0.5, op.Exp(-0.91893853 - z * z)


def _rectify(gap: Value, spread: Value) -> tuple[Value, Value, Value]:
    """Of a Gaussian: the chance that it is positive less a half, how far its positive part's mean lies above
    max(gap, 0), and the last term of (19). Written in t = |a|, nothing large is ever subtracted.
    """
    std = op.Sqrt(spread)
    a = op.Clip(gap / op.Max(std, 1e-18), -6.0, 6.0)
    lean, density = _standard_normal(a)
    t, tail = op.Abs(a), 0.5 - op.Abs(lean)
    g = op.Relu(density - t * tail)
    return lean, std * g, g * (t + g)


def _relu(gap: Value, spread: Value, alpha: Float, dropout: Float) -> tuple[Value, Value]:
    spread = op.Relu(spread)
    lean, lift, shrink = _rectify(gap, spread)
    bend, floor = 1.0 - alpha, alpha * alpha
    mean = op.LeakyRelu(gap, alpha=alpha) + lift * bend
    gain = op.Relu((0.5 + lean) * (1.0 - floor) + floor - shrink * (bend * bend))
    return mean, _dropout(mean, spread * gain, dropout)


def _gelu(centre: Value, spread: Value) -> tuple[Value, Value]:
    spread = op.Relu(spread)
    narrowing = op.Reciprocal(spread + 1.0)
    sharpness = op.Sqrt(narrowing)
    h = op.Clip(centre * sharpness, -6.0, 6.0)
    lean, density = _standard_normal(h)
    gate, lift, narrow_h = 0.5 + lean, spread * (density * sharpness), h * narrowing
    slope = gate + narrow_h * density
    bend = lift * (1.0 + narrowing - narrow_h * h)
    return centre * gate + lift, spread * (slope * slope) + bend * (bend * 0.5)


def _dropout(mean: Value, variance: Value, rate: Float) -> Value:
    return (variance + mean * rate * mean) / (1.0 - rate)


def _first_dropout(mean: Value, rate: Float) -> Value:
    return mean * (rate / (1.0 - rate)) * mean


def _maximum(mean1: Value, variance1: Value, mean2: Value, variance2: Value) -> tuple[Value, Value]:
    spread = op.Relu(variance1 + variance2)
    lean, lift, shrink = _rectify(mean1 - mean2, spread)
    bound = variance1 * (0.5 + lean) + variance2 * (0.5 - lean)
    return op.Max(mean1, mean2) + lift, op.Relu(bound - spread * shrink)


def _max_pool(mean: Value, variance: Value) -> tuple[Value, Value]:
    for axis in (2, 3):
        even = [op.Slice(x, [0], [-1], [axis], [2]) for x in (mean, variance)]
        odd = [op.Slice(x, [1], [_END], [axis], [2]) for x in (mean, variance)]
        mean, variance = _maximum(*even, *odd)
    return mean, variance


def _mix(x: Value, half_word: np.uint32 | np.uint64, *addends: Value) -> Value:
    """A round for each addend: fold the high half into the low half, square, and add."""
    for addend in addends:
        folded = x + x / half_word
        x = folded * folded + addend
    return x


def _stream(keys: Value, site: Int) -> Callable[[Value], Value]:
    """From counters to a draw, as a float, for each row's key and each counter."""
    key_stride, site_stride = np.uint64(11400714819323198485), np.uint64(13787848793156543929)
    word = np.uint64(2**32)
    key = op.Cast(op.Unsqueeze(keys, [1]), to=TensorProto.UINT64) * key_stride + site_stride
    sited = key + op.Cast(site, to=TensorProto.UINT64) * site_stride
    mixed = _mix(key, word, sited, key, sited, key)
    top = mixed / word
    offset, salt = op.Cast(top, to=TensorProto.UINT32), op.Cast(mixed + top, to=TensorProto.UINT32)

    def draw(counter: Value) -> Value:
        plain = counter * np.uint32(2654435769) + offset
        salted = plain + salt
        bits = _mix(plain, np.uint32(2**16), salted, plain, salted)
        return op.Cast(bits / np.uint32(2**8), to=TensorProto.FLOAT)

    return draw


def _places_in_a_row(x: Value) -> Value:
    length = op.ReduceProd(op.Shape(x, start=1), keepdims=0)
    return op.Cast(op.Range(0, length, 1), to=TensorProto.UINT32)


def _sample_dropout(x: Value, keys: Value, rate: Float, site: Int) -> Value:
    draws = op.Reshape(_stream(keys, site)(_places_in_a_row(x)), op.Shape(x))
    return op.Where(op.Less(draws, rate * _LEVELS), 0.0, x * op.Reciprocal(1.0 - rate))


def _sample_normal(x: Value, keys: Value, site: Int) -> Value:
    """Box and Muller's transform of draws 2i and 2i + 1."""
    draw, places = _stream(keys, site), _places_in_a_row(x)
    even = places + places
    uniform = (draw(even) + 1.0) * (1 / _LEVELS)
    angle = draw(even + np.uint32(1)) * (2 * math.pi / _LEVELS)
    radius = op.Sqrt(op.Relu(op.Log(uniform) * -2.0))
    return op.Reshape(radius * op.Cos(angle), op.Shape(x))


def _gaussian_softmax(
    mean: Value, variance: Value, amendments: Value, basis: Value, points: Value, temperature: Value
) -> tuple[Value, ...]:
    """The third axis is that of the points."""
    shift, log_scale, mixing = (op.Slice(amendments, [a], [b], [2]) for a, b in ((0, 1), (1, 2), (2, _END)))
    std = op.Unsqueeze(op.Sqrt(variance + 1e-20), [2])
    centre = (op.Unsqueeze(mean, [2]) + std * shift) / temperature
    deviations = std * op.Exp(log_scale) / temperature * (op.MatMul(mixing, basis) + points)
    log_p = op.LogSoftmax(centre + deviations, axis=1)
    p = op.Exp(log_p)
    average = op.ReduceMean(p, [2], keepdims=1)
    probabilities = op.Squeeze(average, [2])
    variances, logit_variances = (op.ReduceMean(x * x, [2], keepdims=0) for x in (p - average, deviations))
    entropy = op.Abs(op.ReduceSum(probabilities * op.Log(op.Max(probabilities, 1e-37)), [1], keepdims=0))
    negative_point_entropy = op.ReduceSum(op.ReduceMean(p * log_p, [2], keepdims=0), [1], keepdims=0)
    information = op.Relu(entropy + negative_point_entropy)
    return probabilities, variances, entropy, information, op.Squeeze(centre, [2]), logit_variances


def _nearest_class(
    features: Value,
    offset: Value,
    floor: Value,
    centre: Value,
    scale: Value,
    projection: Value,
    class_weight: Value,
    class_bias: Value,
) -> Value:
    x = (op.Log(op.Max(features + offset, floor)) - centre) * scale
    length = op.ReduceSumSquare(x, [1], keepdims=0)
    discount = op.ReduceSumSquare(op.Gemm(x, projection, transB=1), [1], keepdims=0)
    return length - discount + op.ReduceMin(op.Gemm(x, class_weight, class_bias, transB=1), [1], keepdims=0)


OPS = {
    "Relu": CustomOp(_relu, Layout.ELEMENTWISE, filters=True),
    "Gelu": CustomOp(_gelu, Layout.ELEMENTWISE),
    "Dropout": CustomOp(_dropout, Layout.ELEMENTWISE),
    "FirstDropout": CustomOp(_first_dropout, Layout.ELEMENTWISE, filters=True),
    "Max": CustomOp(_maximum, Layout.ELEMENTWISE),
    "MaxPool2x2": CustomOp(_max_pool, Layout.GIVEN_BLOCK),
    "SampleDropout": CustomOp(_sample_dropout, Layout.GIVEN_BLOCK, images=1),
    "SampleNormal": CustomOp(_sample_normal, Layout.PLAIN),
    "GaussianSoftmax": CustomOp(_gaussian_softmax, Layout.PLAIN),
    "NearestClass": CustomOp(_nearest_class, Layout.PLAIN),
}


def functions() -> list[FunctionProto]:
    return [as_function(name, one.formula, DOMAIN, OPSET) for name, one in OPS.items()]


def custom_op(node: NodeProto) -> CustomOp | None:
    return OPS.get(node.op_type) if node.domain == DOMAIN else None
