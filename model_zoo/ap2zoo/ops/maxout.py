"""The maximum over linear maps of one input, which are correlated Gaussians (18, 19).

The node reads that input, and then for each piece the layer that holds it. Piece i is the channels
`channels[i]` of its layer, whose weight is `weight{i}`. `geometry` is that of the convolutions.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from ap2zoo.ir.op import OPS, Layer, Op
from ap2zoo.moments import combining
from ap2zoo.moments.activations import VARIANCE_FLOOR, normal_cdf
from ap2zoo.moments.affine import apply_weights
from ap2zoo.moments.base import Moments
from ap2zoo.moments.maxima import leaky_relu
from ap2zoo.moments.pooling import stacked
from ap2zoo.moments.printed import one_shot_maximum

Covariances = dict[tuple[int, int], Tensor]  # of pieces i < j


def correlated_maximum(x: Moments, y: Moments, covariance: Tensor) -> tuple[Moments, Tensor]:
    """Exact, as y + ReLU(x − y). Also gives Φ(a), the probability that x is the larger."""
    base = y.variance_or_zero()
    spread = (x.variance_or_zero() + base - covariance * 2).clamp_min(0)  # s²
    lead = x.mean - y.mean
    excess = leaky_relu(Moments(lead, spread))
    wins = normal_cdf(lead * (spread + VARIANCE_FLOOR).rsqrt())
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


def _piece_covariances(
    pieces: Sequence[Moments], weights: Sequence[Tensor], of_variance: Callable[[Tensor], Tensor]
) -> Covariances:
    """Cov(w·X, v·X) = Σ wᵢvᵢσᵢ², where `of_variance` applies weights to the input's variance.

    Only the correlation is taken from that, since calibration may have amended the pieces' variances.
    """
    pairs = list(combinations_with_replacement(range(len(pieces)), 2))
    sums, width = of_variance(torch.cat([weights[i] * weights[j] for i, j in pairs], 0)), len(weights[0])
    raw = {pair: sums[:, place * width : (place + 1) * width] for place, pair in enumerate(pairs)}
    gains = [
        ((piece.variance_or_zero() + VARIANCE_FLOOR) / (raw[i, i] + VARIANCE_FLOOR)).sqrt()
        for i, piece in enumerate(pieces)
    ]
    return {(i, j): raw[i, j] * gains[i] * gains[j] for i, j in pairs if i < j}


def _piece(layer: Layer, number: int, axis: int, values: Tensor) -> Tensor:
    return values.index_select(axis, torch.tensor(layer.attributes["channels"][number], device=values.device))


def _plain(layer: Layer, x: Tensor, *outputs: Tensor) -> Tensor:
    pieces = (_piece(layer, number, 1, output) for number, output in enumerate(outputs))
    return reduce(torch.maximum, pieces).reshape(-1, *layer.shape)


def _moments(layer: Layer, x: Moments, *outputs: Moments) -> Moments:
    pieces = [output.map(partial(_piece, layer, number, 1)) for number, output in enumerate(outputs)]
    if layer.paper and len(pieces) > 2:
        largest = one_shot_maximum(stacked([piece.map(lambda v: v.unsqueeze(1)) for piece in pieces]), 1)
    else:
        weights = [_piece(layer, i, 0, layer.weights[f"weight{i}"]) for i in range(len(pieces))]
        of_variance = partial(apply_weights, x.variance_or_zero(), **layer.attributes["geometry"])
        largest = maxout(pieces, _piece_covariances(pieces, weights, of_variance))
    return combining.reshape(largest, layer.shape)


OPS["maxout"] = Op(plain=_plain, moments=_moments, steps=False, trainable=True)
