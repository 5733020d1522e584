"""Steps, argmax and softmax: units that choose, and the probabilities of their choices (8 to 15).

`paper` selects the printed approximation where the default is another.
"""

import math

from torch import Tensor

from ap2zoo.moments.activations import VARIANCE_FLOOR, normal_cdf
from ap2zoo.moments.base import Moments

LOGISTIC_VARIANCE = math.pi**2 / 3  # σ_S²
GUMBEL_VARIANCE = math.pi**2 / 6
_STEP_VARIANCE_FLOOR, _NUDGE = 1e-20, 1e-8
_FARTHEST = 20.0  # standard deviations
_LEAST_REST = 1e-6
MOST_FOR_PAIRS = 256  # (13) holds a value for every pair


def pairwise_log_argmax(x: Moments, axis: int) -> Tensor:
    """log P(each unit is the largest along `axis`) by (13), normalised to sum to 1."""
    variance = x.variance_or_zero() / LOGISTIC_VARIANCE + VARIANCE_FLOOR
    gaps = x.mean.unsqueeze(axis) - x.mean.unsqueeze(axis + 1)  # [y, k]: μ_k − μ_y
    spreads = variance.unsqueeze(axis) + variance.unsqueeze(axis + 1)
    return (-(gaps * spreads.rsqrt()).logsumexp(axis + 1)).log_softmax(axis)


def linear_log_argmax(x: Moments, axis: int) -> Tensor:
    """The same by (15), of centred means: as printed, it changes when a constant is added to all of them."""
    variance, others = x.variance_or_zero() / LOGISTIC_VARIANCE, max(x.mean.shape[axis] - 1, 1)
    spreads = variance * (1 - 1 / others) + variance.sum(axis, keepdim=True) / others
    centred = x.mean - x.mean.mean(axis, keepdim=True)
    return (centred * (spreads + VARIANCE_FLOOR).rsqrt()).log_softmax(axis)


def log_argmax(x: Moments, axis: int, *, paper: bool = False) -> Tensor:
    linear = paper or x.mean.shape[axis] > MOST_FOR_PAIRS
    return linear_log_argmax(x, axis) if linear else pairwise_log_argmax(x, axis)


def with_gumbel_noise(x: Moments) -> Moments:
    """The argmax of these has the softmax of `x` as its probabilities."""
    return x.with_values(x.mean, x.variance_or_zero() + GUMBEL_VARIANCE)


def binary(x: Moments, probability: Tensor) -> Moments:
    """(8): units that are 1 with this probability, and otherwise 0."""
    return x.with_values(probability, probability * (1 - probability))


def heaviside(x: Moments, at_zero: float = 0.0, *, paper: bool = False) -> Moments:
    """Φ(μ/σ), which is exact for a Gaussian. The paper takes the input as logistic: S(μ·σ_S/σ)."""
    # The nudge settles units that are exactly 0, as a black background's are.
    nudged = x.mean + (at_zero - 0.5) * _NUDGE
    a = (nudged * (x.variance_or_zero() + _STEP_VARIANCE_FLOOR).rsqrt()).clamp(-_FARTHEST, _FARTHEST)
    return binary(x, (a * math.sqrt(LOGISTIC_VARIANCE)).sigmoid() if paper else normal_cdf(a))


def logistic_sigmoid_mean(x: Moments) -> Tensor:
    """(9): E S(x), which is also the mean of a step with logistic noise."""
    return (x.mean * (x.variance_or_zero() / LOGISTIC_VARIANCE + 1).rsqrt()).sigmoid()


def argmax(x: Moments, axis: int, *, paper: bool = False) -> Moments:
    """The one-hot indicator (10)."""
    return binary(x, log_argmax(x, axis, paper=paper).exp())


def softmax(x: Moments, axis: int, *, paper: bool = False) -> Moments:
    """As an inner layer, for which the paper gives no variance.

    Ours is the first-order variance D while that is small, and levels off at a one-hot draw's B = q(1 − q):
    B·(1 − 1/√(1 + 2D/B)).
    """
    q, variance = log_argmax(with_gumbel_noise(x), axis, paper=paper).exp(), x.variance_or_zero()
    rest, weighted = 1 - q, q.square() * variance
    rivals = (weighted.sum(axis, keepdim=True) - weighted).clamp_min(0)
    ratio = q * (rest.square() * variance + rivals) / (rest + _LEAST_REST)  # D/B
    root = (ratio * 2 + 1).sqrt()
    return x.with_values(q, q * rest * (ratio * 2) / (root * (root + 1)))
