"""Rules for sources of noise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments import noise
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.ops.table import RULES, Layer, Rule, Sampler

_VARIANCE_FLOOR = 1e-24


def _shared_by_pixels(layer: Layer, attribute: str) -> bool:
    return tuple(layer.attributes[attribute][1:]) != layer.shape[1:]


def _dropout_moments(layer: Layer, x: Moments) -> Moments:
    return noise.dropout(x, layer.attributes["rate"], shared_by_pixels=_shared_by_pixels(layer, "mask_shape"))


# `mask_shape` broadcasts over one image's units: (C, 1, 1) is channel dropout.
RULES["dropout"] = Rule(
    plain=lambda layer, x: x,
    moments=_dropout_moments,
    sample=lambda layer, sampler, x: sampler.dropout(x, site=layer.site, **layer.attributes),
)


def _std(layer: Layer) -> Tensor | float:
    """A tensor among the weights, or a number among the attributes."""
    return layer.weights["std"] if "std" in layer.weights else float(layer.attributes["std"])


def _draw(layer: Layer, sampler: Sampler, x: Tensor) -> Tensor:
    return sampler.normal(x, layer.site, layer.attributes["noise_shape"]) * _std(layer)


# `noise_shape` broadcasts as `mask_shape` does.
RULES["gaussian_dropout"] = Rule(
    plain=lambda layer, x: x * layer.attributes["level"],
    moments=lambda layer, x: noise.gaussian_dropout(
        x, _std(layer), layer.attributes["level"], shared_by_pixels=_shared_by_pixels(layer, "noise_shape")
    ),
    sample=lambda layer, sampler, x: x * (_draw(layer, sampler, x) + layer.attributes["level"]),
)

RULES["gaussian_noise"] = Rule(
    plain=lambda layer, x: x,
    moments=lambda layer, x: noise.gaussian_noise(
        x, _std(layer), shared_by_pixels=_shared_by_pixels(layer, "noise_shape")
    ),
    sample=lambda layer, sampler, x: x + _draw(layer, sampler, x),
)


def _weight_std(layer: Layer) -> Tensor:
    weight = layer.weights["weight"]
    return weight * _std(layer) if layer.attributes["relative"] else torch.zeros_like(weight) + _std(layer)


def _weight_noise_moments(layer: Layer, output: Moments, x: Moments) -> Moments:
    variance = layer.correction.of_variance_weight(_weight_std(layer).square())
    return noise.weight_noise(output, x, variance, **layer.attributes["geometry"])


def _weight_noise_sample(layer: Layer, sampler: Sampler, output: Tensor, x: Tensor) -> Tensor:
    """Each row of the batch gets weights of its own, which all its pixels or tokens share."""
    std = _weight_std(layer)
    if x.ndim == 2:  # each weight is used once, so one draw for each output has the same distribution
        spread = (F.linear(x.square(), std.square()) + _VARIANCE_FLOOR).sqrt()
        return output + sampler.normal(output, layer.site) * spread
    deviations = sampler.normal(x, layer.site, std.shape) * std
    if std.ndim == 2:
        tokens = x.reshape(-1, math.prod(x.shape[1:-1]), x.shape[-1])
        return output + (tokens @ deviations.permute(0, 2, 1)).reshape(-1, *layer.shape)
    geometry, (outputs, inputs, *kernel) = layer.attributes["geometry"], std.shape
    groups, taps, channels = geometry["groups"], math.prod(kernel), x.shape[1]
    # A convolution that only copies gives each pixel's patch, which a matrix product then weighs.
    copying = torch.eye(taps, dtype=x.dtype, device=x.device).repeat(channels, 1).reshape(-1, 1, *kernel)
    patches = F.conv2d(x, copying, None, **{**geometry, "groups": channels})
    patches = patches.reshape(-1, groups, inputs * taps, math.prod(layer.shape[1:]))
    added = deviations.reshape(-1, groups, outputs // groups, inputs * taps) @ patches
    return output + added.reshape(-1, *layer.shape)


# Reads the output of a linear layer or a convolution at its mean weights, and that layer's input.
RULES["weight_noise"] = Rule(
    plain=lambda layer, output, x: output,
    moments=_weight_noise_moments,
    sample=_weight_noise_sample,
    neutral_correction=lambda layer, output, x: Correction(
        scale_out=torch.ones(len(layer.weights["weight"]))
    ),
)
