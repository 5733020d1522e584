"""Adaptive pooling whose windows differ in size or overlap. Both also serve tensors with no variance."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.activations import floored_std
from ap2zoo.moments.base import Moments
from ap2zoo.moments.pooling import NEVER_THE_MAXIMUM, max_of


def _windows(size: int, count: int) -> list[range]:
    return [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]


def adaptive_avg_pool2d(x: Moments, size: Sequence[int]) -> Moments:
    """A matrix on each side of the image."""

    def matrix(axis: int) -> Tensor:
        length = x.mean.shape[axis]
        rows = [
            [(at in span) / len(span) for at in range(length)] for span in _windows(length, size[axis - 2])
        ]
        return torch.tensor(rows, dtype=x.mean.dtype, device=x.mean.device)

    left, right = matrix(2), matrix(3).T.contiguous()
    mean = left @ x.mean @ right
    if x.variance is None:
        return Moments(mean)
    variance = left.square() @ x.variance @ right.square()
    if x.coherence > 0:
        shared = (left @ floored_std(x) @ right).square()
        variance = variance * (1 - x.coherence) + shared * x.coherence
    # Enlarging, as VGG does to small images, makes copies of a pixel and of its noise.
    copies = math.prod(size) / math.prod(x.mean.shape[2:])
    copied = (copies - 1) / (math.prod(size) - 1) if copies > 1 else 0.0
    return Moments(mean, variance, x.coherence + (1 - x.coherence) * copied)


def adaptive_max_pool2d(x: Moments, size: Sequence[int]) -> Moments:
    return _max_along(_max_along(x, 2, size[0]), 3, size[1])


def _max_along(x: Moments, axis: int, count: int) -> Moments:
    """Short windows are filled up from one padded pixel that never wins."""
    length, pads = x.mean.shape[axis], (0, 1) if axis == 3 else (0, 0, 0, 1)
    windows = _windows(length, count)
    variance = None if x.variance is None else F.pad(x.variance, pads)
    padded = x.with_values(F.pad(x.mean, pads, value=NEVER_THE_MAXIMUM), variance)

    def taps(offset: int) -> Moments:
        places = [span[offset] if offset < len(span) else length for span in windows]
        return padded.map(
            lambda values: values.index_select(axis, torch.tensor(places, device=values.device))
        )

    return max_of([taps(offset) for offset in range(max(map(len, windows)))])
