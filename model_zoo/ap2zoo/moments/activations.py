"""Activations besides leaky ReLU, each for a Gaussian input that has a variance."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ap2zoo.moments.base import Moments
from ap2zoo.moments.combining import scale
from ap2zoo.moments.maxima import leaky_relu

_VARIANCE_FLOOR = 1e-12
_FARTHEST = 8.0  # standard deviations

# Evenly spaced points follow a function that is steep against σ better than Gauss-Hermite's do.
_GRID = torch.linspace(-3.6, 3.6, 13, dtype=torch.float64)
_WEIGHTS = (-_GRID.square() / 2).softmax(0)
_POINTS = _GRID / (_WEIGHTS @ _GRID.square()).sqrt()


def integrate(function: Callable[[Tensor], Tensor], x: Moments) -> Moments:
    """Any function that treats each unit alone, by quadrature at 13 points."""
    shape, count = x.mean.shape[1:], len(_POINTS)
    device, dtype = x.mean.device, x.mean.dtype
    points = _POINTS.reshape(count, *[1] * x.mean.ndim).to(device, dtype)
    weights = _WEIGHTS.reshape(1, count).to(device, dtype)
    centre = function(x.mean)
    values = function((_std(x) * points + x.mean).reshape(-1, *shape))
    # Measured from f(μ), so that a small variance is not the difference of two large numbers.
    steps = values.reshape(count, -1) - centre.reshape(1, -1)
    lift, square = weights @ steps, weights @ steps.square()
    variance = (square - lift.square()).clamp_min(0)
    return x.with_values(centre + lift.reshape(-1, *shape), variance.reshape(-1, *shape))


def prelu(x: Moments, slope: Tensor) -> Moments:
    """Exact: αx + (1 − α)·r with r = ReLU(x), where Cov(r, x) = E r² − μ·E r."""
    rectified, bend = leaky_relu(x), 1 - slope
    variance = (
        rectified.variance_or_zero() * (1 - slope.square())
        + x.variance_or_zero() * slope.square()
        + rectified.mean * (rectified.mean - x.mean) * (2 * slope * bend)
    )
    return x.with_values(rectified.mean * bend + x.mean * slope, variance.clamp_min(0))


def clip(x: Moments, low: float | None, high: float | None) -> Moments:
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


def gelu(x: Moments) -> Moments:
    """The gate Φ(x) has the mean Φ(μ/s), with s² = 1 + σ²."""
    std, sharpness = _std(x), (x.variance_or_zero() + 1).rsqrt()
    h, ratio = (x.mean * sharpness).clamp(-_FARTHEST, _FARTHEST), std * sharpness
    first = _pdf(h) * ratio
    return _gated(x, std, normal_cdf(h), first, -first * ratio * h, first * ratio.square() * (h.square() - 1))


def silu(x: Moments) -> Moments:
    """The gate S(x) has a mean close to S(μ/s), with s² = 1 + πσ²/8."""
    std, sharpness = _std(x), (x.variance_or_zero() * (math.pi / 8) + 1).rsqrt()
    gate, ratio = (x.mean * sharpness).sigmoid(), std * sharpness
    slope = gate * (1 - gate)
    first = slope * ratio
    return _gated(
        x, std, gate, first, first * ratio * (1 - gate * 2), first * ratio.square() * (1 - slope * 6)
    )


def hardswish(x: Moments) -> Moments:
    """The gate is (ReLU(x + 3) − ReLU(x − 3)) / 6."""
    std = _std(x)
    a, b = (((x.mean + edge) / std).clamp(-_FARTHEST, _FARTHEST) for edge in (3, -3))
    below, above, pdf_a, pdf_b, unit = normal_cdf(a), normal_cdf(b), _pdf(a), _pdf(b), std / 6
    inside, second = below - above, (pdf_a - pdf_b) * unit
    gate = inside * x.mean / 6 + (below + above) / 2 + second
    return _gated(x, std, gate, inside * unit, second, (b * pdf_b - a * pdf_a) * unit)


def _gated(x: Moments, std: Tensor, gate: Tensor, first: Tensor, second: Tensor, third: Tensor) -> Moments:
    """f(x) = x·G(x), given σᵏ·E G⁽ᵏ⁾ for k up to 3.

    The mean is Stein's identity. The variance is the Hermite series Σ (σᵏ·E f⁽ᵏ⁾)² / k!, up to k = 2.
    """
    linear = std * (gate + second) + x.mean * first
    quadratic = std * (first * 2 + third) + x.mean * second
    return x.with_values(x.mean * gate + std * first, linear.square() + quadratic.square() / 2)


def _std(x: Moments) -> Tensor:
    return (x.variance_or_zero() + _VARIANCE_FLOOR).sqrt()


def normal_cdf(a: Tensor) -> Tensor:
    return (a * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _pdf(a: Tensor) -> Tensor:
    return (a.square() * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
