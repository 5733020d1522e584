"""A trained transformer's linear layers, norms and residual sums. `passes.attention` puts them in."""

import torch
import torch.nn.functional as F

from ap2zoo.ir.op import OPS, Layer, Op, Weighted
from ap2zoo.moments import combining, tokens
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments


def _linear_moments(layer: Layer, x: Moments) -> Moments:
    weights = layer.weights
    factors = tokens.Factors(weights["rows"], weights["columns"])
    return tokens.linear(x, weights["weight"], weights.get("bias"), factors, layer.correction)


def _unchanged(*shape: int) -> Correction:
    return Correction(scale_out=torch.ones(shape), shift=torch.zeros(shape))


# Not trainable, since its factors would go stale.
OPS["token_linear"] = Weighted(
    plain=lambda layer, x: F.linear(x, layer.weights["weight"], layer.weights.get("bias")),
    moments=_linear_moments,
    neutral_correction=lambda layer, x: _unchanged(layer.shape[-1]),
    levelled=True,
    trainable=False,
)

OPS["token_norm"] = Op(
    plain=lambda layer, x: OPS["layer_norm"].plain(layer, x),
    moments=lambda layer, x: tokens.layer_norm(x, **layer.weights, **layer.attributes),
    steps=False,
    trainable=True,
)

# A branch shares noise with the stream that it joins, and how much differs from token to token.
OPS["token_sum"] = Op(
    plain=lambda layer, x, y: x + y,
    moments=lambda layer, x, y: tokens.amended(combining.add(x, y), layer.correction),
    neutral_correction=lambda layer, x, y: _unchanged(*layer.shape),
    levelled=True,
    steps=False,
    trainable=False,
)
