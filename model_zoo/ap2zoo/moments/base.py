"""The pair that AP2 propagates, and the mark for formulas that export as one fused op."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


class Channels(NamedTuple):
    """Where channels lie in a rearranged image: unit number i belongs to channel i // stride % number."""

    number: int
    stride: int

    @classmethod
    def along(cls, axis: int, shape: Sequence[int]) -> "Channels":
        return cls(shape[axis], math.prod(shape[axis + 1 :]))


class Moments(NamedTuple):
    """`variance` is None until the first source of noise, so that such tensors cost nothing extra.

    `coherence` is the share of the variance that all pixels of a channel have in common, as after channel
    dropout. It is one number known before any image is seen, so it folds into the next layer's weights.
    """

    mean: Tensor
    variance: Tensor | None = None
    coherence: float = 0.0
    channels: Channels | None = None  # None: along axis 1

    def with_values(self, mean: Tensor, variance: Tensor | None) -> "Moments":
        """The result of a step that treats each unit alone, and so keeps what the units share."""
        return self._replace(mean=mean, variance=variance)

    def channel_axis(self) -> int | None:
        """None where a reshape has merged the channels with other axes, or split them."""
        if self.channels is None:
            return 1
        shape = self.mean.shape
        return next(
            (axis for axis in range(1, len(shape)) if Channels.along(axis, shape) == self.channels), None
        )

    def variance_or_zero(self) -> Tensor:
        return torch.zeros_like(self.mean) if self.variance is None else self.variance

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Moments":
        """Moves means and variances alike, as a reshape does."""
        variance = None if self.variance is None else rearrange(self.variance)
        return self.with_values(rearrange(self.mean), variance)


FUSED_OPS: dict[Callable[..., Any], tuple[str, Callable[..., Any]]] = {}


def fused(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """On export, a call becomes the op `ai.ap2.<op_type>`: tensors are its inputs, keywords its attributes."""

    def decorate(formula: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(formula)
        def dispatch(*tensors: Tensor, **attributes: float) -> Any:
            if has_torch_function(tensors):
                return handle_torch_function(dispatch, tensors, *tensors, **attributes)
            return formula(*tensors, **attributes)

        FUSED_OPS[dispatch] = (op_type, formula)
        return dispatch

    return decorate


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one value a channel so that it broadcasts over `like`, which is (batch, channels, ...)."""
    return values.reshape(-1, *[1] * (like.ndim - 2))


def sliced(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]
