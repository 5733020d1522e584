"""A Gaussian over the last layer's weights, as noise on the logits. `calibration/posterior.py` fits it.

Its covariance is a Kronecker product, so along each column of `mixing` the logits are independent, with a variance
that is linear in the squares of the features' coordinates.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.op import OPS, Layer, Noise, RandomSource
from ap2zoo.moments.base import Moments

POSTERIOR = "posterior"
_VARIANCE_FLOOR = 1e-24


def as_rows(features: Tensor, pools: bool) -> Tensor:
    """What the last layer weighs. A convolution, or a layer on every token, is averaged over its places."""
    if pools and features.ndim == 4:
        features = F.avg_pool2d(features, list(features.shape[2:]))
    elif pools:
        features = features.mean(1)
    return features.reshape(-1, math.prod(features.shape[1:])) if features.ndim > 2 else features


def squares(weights: Mapping[str, Tensor], rows: Tensor, variance: Tensor | None = None) -> Tensor:
    """The expected squared coordinates of (rows, 1) along `directions`, and then all that those leave over."""
    along, length = (
        F.linear(rows, weights["directions"], weights["offsets"]).square(),
        rows.square().sum(1) + 1,
    )
    if variance is not None:
        along, length = along + F.linear(variance, weights["directions"].square()), length + variance.sum(1)
    return torch.cat([along, (length - along.sum(1)).relu().unsqueeze(1)], 1)


def _moments(layer: Layer, logits: Moments, features: Moments) -> Moments:
    rows = features.map(lambda values: as_rows(values, layer.attributes["pools"]))
    places = math.prod(features.mean.shape[1:]) // rows.mean.shape[1]
    variance = None if rows.variance is None else rows.variance / places  # only input noise gives one
    by_class = layer.weights["mixing"].square() @ layer.weights["variances"]  # folded once, at load
    added = F.linear(squares(layer.weights, rows.mean, variance), by_class)
    return Moments(logits.mean, added if logits.variance is None else logits.variance + added)


def _sample(layer: Layer, sampler: RandomSource, logits: Tensor, features: Tensor) -> Tensor:
    rows = as_rows(features, layer.attributes["pools"])
    spread = (F.linear(squares(layer.weights, rows), layer.weights["variances"]) + _VARIANCE_FLOOR).sqrt()
    return logits + F.linear(sampler.normal(logits, layer.site) * spread, layer.weights["mixing"])


OPS[POSTERIOR] = Noise(
    plain=lambda layer, logits, features: logits,
    moments=_moments,
    sample=_sample,
    describe=lambda node: "a posterior over the last layer's weights",
    steps=False,
    trainable=False,
)
