"""Max and average pooling."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.activations import floored_std
from ap2zoo.moments.affine import UNCORRECTED, Correction
from ap2zoo.moments.base import Moments, fused, per_channel, sliced
from ap2zoo.moments.maxima import maximum
from ap2zoo.moments.printed import one_shot_maximum

NEVER_THE_MAXIMUM = -1e9


def max_pool2d(
    x: Moments,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    *,
    paper: bool = False,
) -> Moments:
    """A tree of pairwise maxima, over rows and then columns. Overlapping windows count as independent.

    `paper` takes the one-shot maximum of each window instead.
    """
    if paper:
        rows = stacked(_taps(x, 2, kernel_size[0], stride[0], padding[0], ceil_mode))
        windows = stacked(_taps(rows, 3, kernel_size[1], stride[1], padding[1], ceil_mode))
        shape = (math.prod(kernel_size), x.mean.shape[1], *windows.mean.shape[2:])
        return one_shot_maximum(windows.map(lambda values: values.reshape(-1, *shape)), 1)
    if (*kernel_size, *stride, *padding, ceil_mode) == (2, 2, 2, 2, 0, 0, False):
        mean, variance = _max_pool_2x2(x.mean, x.variance_or_zero())
        return Moments(mean, variance, x.coherence)
    for axis in (2, 3):
        x = max_of(_taps(x, axis, kernel_size[axis - 2], stride[axis - 2], padding[axis - 2], ceil_mode))
    return x


@fused("MaxPool2x2")
def _max_pool_2x2(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    pooled = max_of(_taps(max_of(_taps(Moments(mean, variance), 2, 2, 2)), 3, 2, 2))
    return pooled.mean, pooled.variance_or_zero()


def stacked(parts: Sequence[Moments]) -> Moments:
    means, variances = [part.mean for part in parts], [part.variance_or_zero() for part in parts]
    return Moments(torch.cat(means, 1), torch.cat(variances, 1))


def _taps(
    x: Moments, axis: int, kernel: int, stride: int, padding: int = 0, ceil_mode: bool = False
) -> list[Moments]:
    """For each place in a window, that place of all windows."""
    size = x.mean.shape[axis]
    count = (size + 2 * padding - kernel + (stride - 1) * ceil_mode) // stride + 1
    if (count - 1) * stride >= size + padding:  # as in torch, no window starts in the padding
        count -= 1
    span = (count - 1) * stride + 1
    after = max(span + kernel - 1 - size - padding, 0)
    if padding or after:
        pads = (padding, after) if axis == 3 else (0, 0, padding, after)
        x = Moments(
            F.pad(x.mean, pads, value=NEVER_THE_MAXIMUM), F.pad(x.variance_or_zero(), pads), x.coherence
        )
    return [x.map(partial(sliced, dim=axis, start=at, end=at + span, step=stride)) for at in range(kernel)]


def max_of(candidates: list[Moments]) -> Moments:
    if len(candidates) == 1:
        return candidates[0]
    half = len(candidates) // 2
    return maximum(max_of(candidates[:half]), max_of(candidates[half:]))


def avg_pool2d(
    x: Moments,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    correction: Correction = UNCORRECTED,
) -> Moments:
    """Averaging n pixels divides their own variance by n, and leaves the part that they share."""

    def average(values: Tensor) -> Tensor:
        return F.avg_pool2d(
            values, list(kernel_size), list(stride), list(padding), ceil_mode, count_include_pad
        )

    # Windows at the border may have fewer pixels, so their divisors are read off an image of ones.
    ones = torch.ones(1, 1, *x.mean.shape[2:], dtype=x.mean.dtype, device=x.mean.device)
    sums = F.avg_pool2d(ones, list(kernel_size), list(stride), list(padding), ceil_mode, divisor_override=1)
    own = average(x.variance_or_zero()) * (average(ones) / sums)
    coherence = x.coherence if correction.coherence is None else per_channel(correction.coherence, x.mean)
    if not isinstance(coherence, float) or coherence > 0:
        own = own * (1 - coherence) + average(floored_std(x)).square() * coherence
    if correction.scale_out is not None:
        own = own * per_channel(correction.scale_out, x.mean)
    return Moments(average(x.mean), own, x.coherence)
