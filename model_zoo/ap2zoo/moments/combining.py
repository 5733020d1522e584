"""Sums, products and concatenation. Two tensors count as independent; calibration amends for the rest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ap2zoo.moments.activations import floored_std
from ap2zoo.moments.affine import UNCORRECTED, Correction
from ap2zoo.moments.base import Channels, Moments


def scale(x: Moments, factor: Tensor | float, offset: Tensor | float | None = None) -> Moments:
    """x·factor + offset, with constants that broadcast over x."""
    mean, variance = x.mean, x.variance
    if isinstance(factor, Tensor) or factor != 1:
        mean, variance = mean * factor, None if variance is None else variance * (factor * factor)
    if offset is not None and (isinstance(offset, Tensor) or offset != 0):
        mean = mean + offset
    return x.with_values(mean, variance)


def add(x: Moments, y: Moments) -> Moments:
    mean = x.mean + y.mean
    first, *others = (part.variance for part in (x, y) if part.variance is not None)
    variance = first + others[0] if others else first
    if variance.shape != mean.shape:
        variance = variance.expand(-1, *mean.shape[1:])
    return _joined((x, y), mean, variance)


def multiply(x: Moments, y: Moments) -> Moments:
    """Var xy = σx²·μy² + σy²·(μx² + σx²)."""
    if x.variance is None:
        x, y = y, x
    variance = x.variance_or_zero() * y.mean.square()
    if y.variance is not None:
        variance = variance + y.variance * (x.mean.square() + x.variance_or_zero())
    return _joined((x, y), x.mean * y.mean, variance)


def expand(x: Moments, shape: Sequence[int]) -> Moments:
    wide = x.map(lambda values: values.expand(-1, *shape))
    return _joined([x], wide.mean, wide.variance_or_zero())


def _joined(parts: Sequence[Moments], mean: Tensor, variance: Tensor) -> Moments:
    """A part that is broadcast over the pixels, such as a squeeze-and-excitation gate, is shared by all of them."""
    noisy = [part for part in parts if part.variance is not None]
    shares = [part.coherence if part.mean.shape[2:] == mean.shape[2:] else 1.0 for part in noisy]
    channels = next((part.channels for part in noisy if part.mean.shape == mean.shape), None)
    return Moments(mean, variance, sum(shares) / len(shares), channels)


def concatenate(parts: Sequence[Moments], axis: int) -> Moments:
    mean = torch.cat([part.mean for part in parts], axis)
    variance = torch.cat([part.variance_or_zero() for part in parts], axis)
    noisy = [part for part in parts if part.variance is not None]
    sizes = [part.mean.shape[axis] for part in noisy]
    coherence = sum(part.coherence * size for part, size in zip(noisy, sizes, strict=True)) / sum(sizes)
    return resized(noisy[0]._replace(coherence=coherence), mean, variance)


def resized(x: Moments, mean: Tensor, variance: Tensor | None) -> Moments:
    """After a step that changes the lengths of axes, but not their order."""
    axis = x.channel_axis()
    if axis is None:
        return Moments(mean, variance)
    return Moments(mean, variance, x.coherence, None if axis == 1 else Channels.along(axis, mean.shape))


def reshape(x: Moments, shape: Sequence[int]) -> Moments:
    channels = x.channels or Channels.along(1, x.mean.shape)
    moved = x.map(lambda values: values.reshape(-1, *shape))
    return moved._replace(channels=None if channels == Channels.along(1, moved.mean.shape) else channels)


def permute(x: Moments, order: Sequence[int]) -> Moments:
    moved, axis = x.map(lambda values: values.permute(*order)), x.channel_axis()
    if axis is None:
        return Moments(moved.mean, moved.variance)
    axis = list(order).index(axis)
    return moved._replace(channels=None if axis == 1 else Channels.along(axis, moved.mean.shape))


def average(x: Moments, axes: list[int], correction: Correction = UNCORRECTED) -> Moments:
    """Keeps the axes, with length 1. Noise that pixels share does not shrink when they are averaged."""
    variance = x.variance_or_zero()
    own = variance.mean(axes, keepdim=True) / math.prod(variance.shape[axis] for axis in axes)
    over_pixels = x.channel_axis() not in (None, *axes)
    coherence = x.coherence * over_pixels if correction.coherence is None else correction.coherence
    if isinstance(coherence, Tensor) or coherence > 0:
        shared = floored_std(x).mean(axes, keepdim=True).square()
        own = own * (1 - coherence) + shared * coherence
    if correction.scale_out is not None:
        own = own * correction.scale_out
    return resized(x, x.mean.mean(axes, keepdim=True), own)
