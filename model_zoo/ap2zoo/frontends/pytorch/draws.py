"""What stands in for torch's random functions where a model's noise is to be off."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout, torch.feature_dropout)


def without_dropout(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if func is F.scaled_dot_product_attention:
        given = dict(
            zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)
        )
        return func(**given | kwargs | {"dropout_p": 0.0})
    return args[0] if func in _DROPOUTS and args else func(*args, **kwargs)


class NoiseOff(TorchFunctionMode):
    """Gives each draw's mean. Models written for sampling keep their noise on in evaluation mode."""

    def __init__(self) -> None:
        super().__init__()
        self._uniforms: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.gumbel_softmax:
            return args[0].softmax(kwargs["dim"])
        result = without_dropout(func, args, kwargs)
        match getattr(func, "__name__", "").strip("_"), args:
            case "randn" | "randn_like", _:
                return result.zero_()
            case "normal", _:
                given = args[1:] if func is Tensor.normal_ else args
                return result.zero_().add_(kwargs.get("mean", given[0] if given else 0))
            case "bernoulli", (input, *rest):
                default = 0.5 if func is Tensor.bernoulli_ else input
                return result.zero_().add_(kwargs.get("p", rest[0] if rest else default))
            case "rand" | "rand_like", _:
                self._uniforms.append(result)
            case ("lt" | "le" | "gt" | "ge") as op, (first, second):
                for uniform, edge, below in ((first, second, op[0] == "l"), (second, first, op[0] == "g")):
                    if any(uniform is drawn for drawn in self._uniforms):
                        share = (torch.zeros_like(uniform) + edge).clamp(0, 1)
                        return share if below else 1 - share
        return result
