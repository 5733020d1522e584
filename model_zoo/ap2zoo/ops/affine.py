"""Rules for linear layers, convolutions and normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments import affine
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.moments.normalising import layer_norm
from ap2zoo.ops.table import RULES, Layer, Rule

_MOMENTUM = 0.1


def _weight_and_bias(layer: Layer) -> tuple[Tensor, Tensor | None]:
    return layer.weights["weight"], layer.weights.get("bias")


def _neutral_correction(layer: Layer, x: Moments) -> Correction:
    outputs, inputs, *kernel = layer.weights["weight"].shape
    coherence = torch.full((inputs,), x.coherence) if max(kernel, default=1) > 1 else None
    if channels := affine.coherent_channels(x):
        coherence = torch.full((channels.number,), x.coherence)
    return Correction(torch.ones(inputs), torch.ones(outputs), torch.zeros(outputs), coherence)


RULES["linear"] = Rule(
    plain=lambda layer, x: F.linear(x, *_weight_and_bias(layer)),
    moments=lambda layer, x: affine.linear(x, *_weight_and_bias(layer), layer.correction),
    neutral_correction=_neutral_correction,
)

RULES["conv2d"] = Rule(
    plain=lambda layer, x: F.conv2d(x, *_weight_and_bias(layer), **layer.attributes),
    moments=lambda layer, x: affine.conv2d(
        x, *_weight_and_bias(layer), layer.correction, factorised=layer.factorised, **layer.attributes
    ),
    neutral_correction=_neutral_correction,
)


def _batch_norm_plain(layer: Layer, x: Tensor) -> Tensor:
    arguments: dict[str, Any] = {**layer.weights, **layer.attributes}
    return F.batch_norm(x, **arguments, training=layer.training, momentum=_MOMENTUM)


def _batch_norm_moments(layer: Layer, x: Moments) -> Moments:
    weights = layer.weights
    centre, spread = weights["running_mean"], weights["running_var"]
    if layer.training:
        centre, spread = affine.batch_statistics(x.map(lambda values: values.to(centre.dtype)))
        weights["running_mean"].lerp_(centre.detach(), _MOMENTUM)
        weights["running_var"].lerp_(spread.detach(), _MOMENTUM)
    return affine.batch_norm(x, centre, spread, weights["weight"], weights["bias"], **layer.attributes)


RULES["batch_norm"] = Rule(_batch_norm_plain, _batch_norm_moments)


def _layer_norm_plain(layer: Layer, x: Tensor) -> Tensor:
    weight, bias = _weight_and_bias(layer)
    return F.layer_norm(x, weight.shape, weight, bias, **layer.attributes)


RULES["layer_norm"] = Rule(
    _layer_norm_plain, lambda layer, x: layer_norm(x, **layer.weights, **layer.attributes)
)
