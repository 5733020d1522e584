"""Linear maps: the mean goes through the weights and the variance through their squares (6)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.base import Channels, Moments, per_channel

_TINY = 1e-30


class Correction(NamedTuple):
    """Per-channel amends for the correlations that (6b) ignores. All of them fold into the weights."""

    scale_in: Tensor | None = None
    scale_out: Tensor | None = None
    shift: Tensor | None = None
    coherence: Tensor | None = None

    def of_bias(self, bias: Tensor | None) -> Tensor | None:
        if self.shift is None:
            return bias
        return self.shift if bias is None else bias + self.shift

    def of_variance_weight(self, weight: Tensor) -> Tensor:
        if self.scale_in is not None:
            weight = weight * per_channel(self.scale_in, weight)
        if self.scale_out is not None:
            weight = weight * self.scale_out.reshape(-1, *[1] * (weight.ndim - 1))
        return weight


UNCORRECTED = Correction()


def linear(x: Moments, weight: Tensor, bias: Tensor | None, correction: Correction = UNCORRECTED) -> Moments:
    mean = F.linear(x.mean, weight, correction.of_bias(bias))
    if x.variance is None:
        return Moments(mean)
    squares = correction.of_variance_weight(weight.square())
    if channels := coherent_channels(x):
        return Moments(
            mean, _flattened_variance(x.variance, weight, squares, channels, x.coherence, correction)
        )
    variance = F.linear(x.variance, squares)
    if mean.ndim > 2 and x.channel_axis() == mean.ndim - 1:  # a 1×1 convolution with the channels last
        return Moments(mean, variance, x.coherence, Channels.along(mean.ndim - 1, mean.shape))
    return Moments(mean, variance)


def coherent_channels(x: Moments) -> Channels | None:
    """The channels of a flattened image whose pixels share noise."""
    return x.channels if x.coherence > 0 and x.mean.ndim == 2 else None


def _flattened_variance(
    variance: Tensor,
    weight: Tensor,
    squares: Tensor,
    channels: Channels,
    coherence: float,
    correction: Correction,
) -> Tensor:
    """The shared part is Σ over channels of (Σ over pixels of w·σ)², which costs one more matrix product."""
    share = correction.coherence
    if share is None:
        share = torch.full((channels.number,), coherence, dtype=weight.dtype, device=weight.device)
    share = share.reshape(-1, 1)
    outputs, inputs = weight.shape
    pixels = inputs // channels.number
    layout = (pixels // channels.stride, *channels)
    own = F.linear(variance, (squares.reshape(outputs, *layout) * (1 - share)).reshape(outputs, inputs))
    std = (
        (variance + _TINY)
        .sqrt()
        .reshape(-1, *layout)
        .permute(2, 0, 1, 3)
        .reshape(channels.number, -1, pixels)
    )
    by_channel = (weight.reshape(outputs, *layout) * share.sqrt()).permute(2, 1, 3, 0)
    shared = (std @ by_channel.reshape(channels.number, pixels, outputs)).square().sum(0)
    return own + (shared if correction.scale_out is None else shared * correction.scale_out)


def conv2d(
    x: Moments,
    weight: Tensor,
    bias: Tensor | None,
    correction: Correction = UNCORRECTED,
    *,
    factorised: bool = False,
    **geometry: Any,
) -> Moments:
    """Noise shared by a channel's pixels adds up before it is squared: (Σw)² takes the place of Σw²."""
    mean = F.conv2d(x.mean, weight, correction.of_bias(bias), **geometry)
    if x.variance is None:
        return Moments(mean)
    squares = weight.square()
    coherence = x.coherence if correction.coherence is None else per_channel(correction.coherence, weight)
    if not isinstance(coherence, float) or coherence > 0:
        shared = weight.sum((2, 3), keepdim=True).square() / (weight.shape[2] * weight.shape[3])
        squares = squares * (1 - coherence) + shared * coherence
    squares = correction.of_variance_weight(squares)
    convolve = _factorised_conv2d if factorised else F.conv2d
    return Moments(mean, convolve(x.variance, squares, **geometry), x.coherence)


def _factorised_conv2d(variance: Tensor, squares: Tensor, **geometry: Any) -> Tensor:
    """W²[o,i,k] ≈ A[o,i]·B[i,k] from the marginal sums: a depthwise and a 1×1 convolution. No groups."""
    channels = squares.shape[1]
    pointwise = squares.sum((2, 3), keepdim=True)
    depthwise = squares.sum(0, keepdim=True) / (pointwise.sum(0, keepdim=True) + _TINY)
    depthwise = depthwise.reshape(channels, 1, *squares.shape[2:])
    return F.conv2d(F.conv2d(variance, depthwise, **{**geometry, "groups": channels}), pointwise)


def batch_norm(
    x: Moments, centre: Tensor, spread: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> Moments:
    """A per-channel affine map, given the mean `centre` and the variance `spread` to normalise by."""
    scale = weight * torch.rsqrt(spread + eps)
    mean = x.mean * per_channel(scale, x.mean) + per_channel(bias - centre * scale, x.mean)
    if x.variance is None:
        return Moments(mean)
    return Moments(mean, x.variance * per_channel(scale.square(), x.mean), x.coherence)


def batch_statistics(x: Moments) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance over the batch and the noise together, as sampling would see them."""
    others = [0, *range(2, x.mean.ndim)]
    centre = x.mean.mean(others)
    spread = (x.mean - per_channel(centre, x.mean)).square().mean(others)
    return centre, spread + x.variance_or_zero().mean(others)
