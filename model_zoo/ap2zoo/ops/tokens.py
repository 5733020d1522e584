"""Cheap rules for a trained transformer's linear layers, norms and residual sums. `passes.attention` puts them in.

Each errs a little on average, and calibration takes that error out layer by layer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.op import OPS, Layer, Op, Weighted
from ap2zoo.moments import combining
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments

_TINY = 1e-30


def factors_of_squares(weight: Tensor) -> dict[str, Tensor]:
    """W²[o, i] ≈ rows[o]·columns[i], which has the same sum along every row and every column."""
    squares = weight.square()
    return {"rows": squares.sum(1), "columns": squares.sum(0) / (squares.sum() + _TINY)}


def _linear(layer: Layer, x: Moments) -> Moments:
    """Each token's variances collapse into one number, which is then spread over the outputs."""
    weights, correction = layer.weights, layer.correction
    rows = weights["rows"] if correction.scale_out is None else weights["rows"] * correction.scale_out
    level = x.variance_or_zero() @ weights["columns"].reshape(-1, 1)
    return Moments(F.linear(x.mean, weights["weight"], correction.of_bias(weights.get("bias"))), level * rows)


def _layer_norm(x: Moments, weight: Tensor, bias: Tensor, *, eps: float) -> Moments:
    """Noise widens the spread that divides the channels. Over so many, that spread itself hardly varies."""
    variance, centred = x.variance_or_zero(), x.mean - x.mean.mean(-1, keepdim=True)
    spread = centred.square().sum(-1, keepdim=True) / weight.shape[0] + variance.mean(-1, keepdim=True)
    gain = weight / (spread + eps).sqrt()
    return Moments(centred * gain + bias, variance * gain.square())


def amended(x: Moments, correction: Correction) -> Moments:
    if correction.shift is None or correction.scale_out is None:
        return x
    return x.with_values(x.mean + correction.shift, x.variance_or_zero() * correction.scale_out)


def _unchanged(*shape: int) -> Correction:
    return Correction(scale_out=torch.ones(shape), shift=torch.zeros(shape))


# Not trainable, since its factors would go stale.
OPS["token_linear"] = Weighted(
    plain=lambda layer, x: F.linear(x, layer.weights["weight"], layer.weights.get("bias")),
    moments=_linear,
    neutral_correction=lambda layer, x: _unchanged(layer.shape[-1]),
    levelled=True,
    trainable=False,
)

OPS["token_norm"] = Op(
    plain=lambda layer, x: OPS["layer_norm"].plain(layer, x),
    moments=lambda layer, x: _layer_norm(x, **layer.weights, **layer.attributes),
    steps=False,
    trainable=True,
)

# A branch shares noise with the stream that it joins, and how much differs from token to token.
OPS["token_sum"] = Op(
    plain=lambda layer, x, y: x + y,
    moments=lambda layer, x, y: amended(combining.add(x, y), layer.correction),
    neutral_correction=lambda layer, x, y: _unchanged(*layer.shape),
    levelled=True,
    steps=False,
    trainable=False,
)
