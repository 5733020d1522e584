"""The pair that AP2 propagates, and the mark for formulas that export as one fused op."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


class Moments(NamedTuple):
    """`variance` is None until the first source of noise, so that such tensors cost nothing extra.

    `coherence` is the share of the variance that all pixels of a channel have in common, as after channel
    dropout. It is one number known before any image is seen, so it folds into the next layer's weights.
    """

    mean: Tensor
    variance: Tensor | None = None
    coherence: float = 0.0

    def variance_or_zero(self) -> Tensor:
        return torch.zeros_like(self.mean) if self.variance is None else self.variance

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Moments":
        """Moves means and variances alike, as a reshape does."""
        variance = None if self.variance is None else rearrange(self.variance)
        return Moments(rearrange(self.mean), variance, self.coherence)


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
