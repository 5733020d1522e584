"""Cheap rules for the layers around attention, which treat each token alone.

Each errs a little on average, and calibration takes that error out layer by layer.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments

_TINY = 1e-30


class Factors(NamedTuple):
    """W²[o, i] ≈ rows[o]·columns[i], which has the same sum along every row and every column."""

    rows: Tensor
    columns: Tensor


def factors_of_squares(weight: Tensor) -> Factors:
    squares = weight.square()
    return Factors(squares.sum(1), squares.sum(0) / (squares.sum() + _TINY))


def linear(
    x: Moments, weight: Tensor, bias: Tensor | None, factors: Factors, correction: Correction
) -> Moments:
    """Each token's variances collapse into one number, which is then spread over the outputs."""
    rows = factors.rows if correction.scale_out is None else factors.rows * correction.scale_out
    level = x.variance_or_zero() @ factors.columns.reshape(-1, 1)
    return Moments(F.linear(x.mean, weight, correction.of_bias(bias)), level * rows)


def layer_norm(x: Moments, weight: Tensor, bias: Tensor, *, eps: float) -> Moments:
    """Noise widens the spread that divides the channels. Over so many, that spread itself hardly varies."""
    variance, centred = x.variance_or_zero(), x.mean - x.mean.mean(-1, keepdim=True)
    spread = centred.square().sum(-1, keepdim=True) / weight.shape[0] + variance.mean(-1, keepdim=True)
    gain = weight / (spread + eps).sqrt()
    return Moments(centred * gain + bias, variance * gain.square())


def amended(x: Moments, correction: Correction) -> Moments:
    if correction.shift is None or correction.scale_out is None:
        return x
    return x.with_values(x.mean + correction.shift, x.variance_or_zero() * correction.scale_out)
