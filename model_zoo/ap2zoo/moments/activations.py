"""What the rules of activations share: quadrature, and the normal distribution."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ap2zoo.moments.base import Moments

# Where a ReLU is nearly always off, rounding makes its variance 0 but not the gradient of it. Under a square
# root with a lower floor, that gradient would drown the true ones.
VARIANCE_FLOOR = 1e-12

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
    values = function((floored_std(x) * points + x.mean).reshape(-1, *shape))
    # Measured from f(μ), so that a small variance is not the difference of two large numbers.
    steps = values.reshape(count, -1) - centre.reshape(1, -1)
    lift, square = weights @ steps, weights @ steps.square()
    variance = (square - lift.square()).clamp_min(0)
    return x.with_values(centre + lift.reshape(-1, *shape), variance.reshape(-1, *shape))


def floored_std(x: Moments) -> Tensor:
    return (x.variance_or_zero() + VARIANCE_FLOOR).sqrt()


def normal_cdf(a: Tensor) -> Tensor:
    return (a * math.sqrt(0.5)).erf() * 0.5 + 0.5


def normal_pdf(a: Tensor) -> Tensor:
    return (a.square() * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
