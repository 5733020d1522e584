"""What stands in for some of torch's functions while a model is captured, in terms that have rules."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RARE = ("bias_k", "key_padding_mask", "static_k", "static_v")

# Only ever traced, so it needs no kernel.
torch.library.define(
    "ap2::categorical", "(Tensor self, int dim) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
torch.library.register_fake("ap2::categorical", lambda logits, dim: torch.empty_like(logits))


class StandIns(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.gumbel_softmax and kwargs["hard"]:  # a dozen ops, which make one draw
            return torch.ops.ap2.categorical(args[0], kwargs["dim"])
        if func is F.multi_head_attention_forward:
            bound = inspect.signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            if _is_usual(given := SimpleNamespace(**bound.arguments)):
                return _attend(given)
        return func(*args, **(kwargs or {}))


def _is_usual(given: SimpleNamespace) -> bool:
    one_mask = given.attn_mask is None or (given.attn_mask.ndim == 2 and given.attn_mask.is_floating_point())
    extras = given.add_zero_attn or any(getattr(given, name) is not None for name in _RARE)
    return bool(given.query.ndim == 3 and one_mask and not extras)


def _attend(given: SimpleNamespace) -> tuple[Tensor, Tensor | None]:
    """On (tokens, batch, channels). torch's own code merges the batch with the heads, which no rule can follow."""
    separate = (given.q_proj_weight, given.k_proj_weight, given.v_proj_weight)
    projections = separate if given.use_separate_proj_weight else given.in_proj_weight.chunk(3)
    biases = [None] * 3 if given.in_proj_bias is None else given.in_proj_bias.chunk(3)
    query, key, value = (
        F.linear(x.transpose(0, 1), weight, bias).unflatten(2, (given.num_heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((given.query, given.key, given.value), projections, biases, strict=True)
    )
    scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[3])
    if given.attn_mask is not None:
        scores = scores + given.attn_mask
    weights = F.dropout(torch.softmax(scores, 3), given.dropout_p, given.training)
    output = F.linear(
        (weights @ value).transpose(1, 2).flatten(2), given.out_proj_weight, given.out_proj_bias
    )
    reported = weights.mean(1) if given.average_attn_weights else weights
    return output.transpose(0, 1), reported if given.need_weights else None
