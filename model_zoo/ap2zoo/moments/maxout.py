"""Maxima of correlated Gaussians (18, 19), such as linear maps of the same input."""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from ap2zoo.moments.activations import normal_cdf
from ap2zoo.moments.base import Moments
from ap2zoo.moments.maxima import leaky_relu

_VARIANCE_FLOOR = 1e-12

Covariances = dict[tuple[int, int], Tensor]  # of pieces i < j


def correlated_maximum(x: Moments, y: Moments, covariance: Tensor) -> tuple[Moments, Tensor]:
    """Exact, as y + ReLU(x − y). Also gives Φ(a), the probability that x is the larger."""
    base = y.variance_or_zero()
    spread = (x.variance_or_zero() + base - covariance * 2).clamp_min(0)  # s²
    lead = x.mean - y.mean
    excess = leaky_relu(Moments(lead, spread))
    wins = normal_cdf(lead * (spread + _VARIANCE_FLOOR).rsqrt())
    variance = base + excess.variance_or_zero() + (covariance - base) * wins * 2
    return x.with_values(y.mean + excess.mean, variance.clamp_min(0)), wins


def maxout(pieces: Sequence[Moments], covariances: Covariances) -> Moments:
    """Takes in one piece after another. The maximum so far has the covariances of whichever piece won."""
    best = pieces[0]
    shared = {later: covariances[0, later] for later in range(1, len(pieces))}
    for index in range(1, len(pieces)):
        best, stays = correlated_maximum(best, pieces[index], shared.pop(index))
        shared = {
            later: old * stays + covariances[index, later] * (1 - stays) for later, old in shared.items()
        }
    return best


def piece_covariances(
    pieces: Sequence[Moments], weights: Sequence[Tensor], of_variance: Callable[[Tensor], Tensor]
) -> Covariances:
    """Cov(w·X, v·X) = Σ wᵢvᵢσᵢ², where `of_variance` applies weights to the input's variance.

    Only the correlation is taken from that, since calibration may have amended the pieces' variances.
    """
    pairs = list(combinations_with_replacement(range(len(pieces)), 2))
    sums, width = of_variance(torch.cat([weights[i] * weights[j] for i, j in pairs], 0)), len(weights[0])
    raw = {pair: sums[:, place * width : (place + 1) * width] for place, pair in enumerate(pairs)}
    gains = [
        ((piece.variance_or_zero() + _VARIANCE_FLOOR) / (raw[i, i] + _VARIANCE_FLOOR)).sqrt()
        for i, piece in enumerate(pieces)
    ]
    return {(i, j): raw[i, j] * gains[i] * gains[j] for i, j in pairs if i < j}
