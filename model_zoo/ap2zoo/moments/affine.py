"""Linear maps: the mean goes through the weights and the variance through their squares (6)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.activations import VARIANCE_FLOOR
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


def apply_weights(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    """A linear layer or a convolution, whichever `weight` belongs to, with no bias."""
    return F.linear(x, weight) if weight.ndim == 2 else F.conv2d(x, weight, None, **geometry)


def linear(x: Moments, weight: Tensor, bias: Tensor | None, correction: Correction = UNCORRECTED) -> Moments:
    mean = F.linear(x.mean, weight, correction.of_bias(bias))
    squares = correction.of_variance_weight(weight.square())
    if channels := coherent_channels(x):
        return Moments(
            mean,
            _flattened_variance(x.variance_or_zero(), weight, squares, channels, x.coherence, correction),
        )
    variance = F.linear(x.variance_or_zero(), squares)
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
        (variance + VARIANCE_FLOOR)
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
    coherence = x.coherence if correction.coherence is None else per_channel(correction.coherence, weight)
    squares, shared = weight.square(), None
    if not isinstance(coherence, float) or coherence > 0:
        shared = weight.sum((2, 3), keepdim=True).square() / (weight.shape[2] * weight.shape[3])

    def blend(linear_map: Callable[[Tensor], Tensor]) -> Tensor:
        own = linear_map(squares)
        return own if shared is None else own * (1 - coherence) + linear_map(shared) * coherence

    if factorised:
        depthwise, pointwise = _factors(blend, weight.shape, correction)
        variance = F.conv2d(
            F.conv2d(x.variance_or_zero(), depthwise, **{**geometry, "groups": weight.shape[1]}), pointwise
        )
    else:
        variance = F.conv2d(
            x.variance_or_zero(), correction.of_variance_weight(blend(lambda w: w)), **geometry
        )
    return Moments(mean, variance, x.coherence)


def _factors(
    blend: Callable[[Callable[[Tensor], Tensor]], Tensor], shape: torch.Size, correction: Correction
) -> tuple[Tensor, Tensor]:
    """W²[o,i,k] ≈ A[o,i]·B[i,k] from the marginal sums: a depthwise and a 1×1 convolution. No groups.

    The sums come before the corrections, so that calibration's gradients never have the weights' full size.
    """
    outputs, inputs, height, width = shape

    def over_outputs(values: Tensor) -> Tensor:
        if correction.scale_out is None:
            return values.sum(0, keepdim=True)
        return (correction.scale_out.reshape(1, -1) @ values.reshape(outputs, -1)).reshape(
            1, *values.shape[1:]
        )

    taps = blend(over_outputs)
    depthwise = (taps / (taps.sum((2, 3), keepdim=True) + _TINY)).reshape(inputs, 1, height, width)
    pointwise = blend(lambda values: values.mean((2, 3), keepdim=True)) * (height * width)
    return depthwise, correction.of_variance_weight(pointwise)


def batch_norm(
    x: Moments, centre: Tensor, spread: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> Moments:
    """A per-channel affine map, given the mean `centre` and the variance `spread` to normalise by."""
    scale = weight * torch.rsqrt(spread + eps)
    mean = x.mean * per_channel(scale, x.mean) + per_channel(bias - centre * scale, x.mean)
    return Moments(mean, x.variance_or_zero() * per_channel(scale.square(), x.mean), x.coherence)


def batch_statistics(x: Moments) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance over the batch and the noise together, as sampling would see them."""
    others = [0, *range(2, x.mean.ndim)]
    centre = x.mean.mean(others)
    spread = (x.mean - per_channel(centre, x.mean)).square().mean(others)
    return centre, spread + x.variance_or_zero().mean(others)
