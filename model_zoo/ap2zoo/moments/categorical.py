"""Steps, argmax and softmax: units that choose, and the probabilities of their choices (8 to 15).

`paper` selects the printed approximation where the default is another.
"""

import math

from torch import Tensor

from ap2zoo.moments.base import Moments

LOGISTIC_VARIANCE = math.pi**2 / 3  # σ_S²
GUMBEL_VARIANCE = math.pi**2 / 6
_VARIANCE_FLOOR = 1e-12
_MOST_FOR_PAIRS = 256  # (13) holds a value for every pair


def pairwise_log_argmax(x: Moments, axis: int) -> Tensor:
    """log P(each unit is the largest along `axis`) by (13), normalised to sum to 1."""
    variance = x.variance_or_zero() / LOGISTIC_VARIANCE + _VARIANCE_FLOOR
    gaps = x.mean.unsqueeze(axis) - x.mean.unsqueeze(axis + 1)  # [y, k]: μ_k − μ_y
    spreads = variance.unsqueeze(axis) + variance.unsqueeze(axis + 1)
    return (-(gaps * spreads.rsqrt()).logsumexp(axis + 1)).log_softmax(axis)


def linear_log_argmax(x: Moments, axis: int) -> Tensor:
    """The same by (15), of centred means: as printed, it changes when a constant is added to all of them."""
    variance, others = x.variance_or_zero() / LOGISTIC_VARIANCE, max(x.mean.shape[axis] - 1, 1)
    spreads = variance * (1 - 1 / others) + variance.sum(axis, keepdim=True) / others
    centred = x.mean - x.mean.mean(axis, keepdim=True)
    return (centred * (spreads + _VARIANCE_FLOOR).rsqrt()).log_softmax(axis)


def log_argmax(x: Moments, axis: int, *, paper: bool = False) -> Tensor:
    linear = paper or x.mean.shape[axis] > _MOST_FOR_PAIRS
    return linear_log_argmax(x, axis) if linear else pairwise_log_argmax(x, axis)


def with_gumbel_noise(x: Moments) -> Moments:
    """The argmax of these has the softmax of `x` as its probabilities."""
    return x.with_values(x.mean, x.variance_or_zero() + GUMBEL_VARIANCE)
