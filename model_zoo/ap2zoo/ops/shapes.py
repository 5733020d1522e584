"""Rules for nodes that only move values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments import combining
from ap2zoo.moments.base import Moments
from ap2zoo.ops.table import RULES, Layer, Rule

RULES["reshape"] = Rule(
    plain=lambda layer, x: x.reshape(-1, *layer.shape),
    moments=lambda layer, x: combining.reshape(x, layer.shape),
)

RULES["permute"] = Rule(
    plain=lambda layer, x: x.permute(*layer.attributes["order"]),
    moments=lambda layer, x: combining.permute(x, **layer.attributes),
)

RULES["expand"] = Rule(
    plain=lambda layer, x: x.expand(-1, *layer.shape),
    moments=lambda layer, x: combining.expand(x, layer.shape),
)

RULES["concatenate"] = Rule(
    plain=lambda layer, *parts: torch.cat(parts, layer.attributes["axis"]),
    moments=lambda layer, *parts: combining.concatenate(parts, **layer.attributes),
)


def _slice(layer: Layer, x: Tensor) -> Tensor:
    span = slice(*(layer.attributes[name] for name in ("start", "stop", "step")))
    return x[(*[slice(None)] * layer.attributes["axis"], span)]


RULES["slice"] = Rule(
    _slice, lambda layer, x: combining.resized(x, _slice(layer, x.mean), _slice(layer, x.variance))
)


def _pad_moments(layer: Layer, x: Moments) -> Moments:
    variance = F.pad(x.variance_or_zero(), layer.attributes["pad"], layer.attributes["mode"])
    return combining.resized(x, F.pad(x.mean, **layer.attributes), variance)


RULES["pad"] = Rule(lambda layer, x: F.pad(x, **layer.attributes), _pad_moments)


def _full(layer: Layer, x: Tensor) -> Tensor:
    one_each = x[:, :1, :1, :1].reshape(-1, *[1] * len(layer.shape))
    level: Tensor = torch.zeros_like(one_each) + layer.attributes["value"]
    return level.expand(-1, *layer.shape)


RULES["full"] = Rule(_full, lambda layer, x: Moments(_full(layer, x.mean)))
