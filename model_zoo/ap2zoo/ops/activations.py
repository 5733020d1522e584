"""Rules for activations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments import activations, maxima
from ap2zoo.moments.base import Moments, per_channel
from ap2zoo.moments.categorical import logistic_sigmoid_mean
from ap2zoo.moments.combining import scale
from ap2zoo.moments.printed import shortcut_leaky_relu
from ap2zoo.ops.table import RULES, Layer, Rule


def _leaky_relu_plain(layer: Layer, x: Tensor) -> Tensor:
    alpha = layer.attributes["alpha"]
    return F.leaky_relu(x, alpha) if alpha else torch.relu(x)


def _leaky_relu_moments(layer: Layer, x: Moments) -> Moments:
    alpha = layer.attributes["alpha"]
    return shortcut_leaky_relu(x, alpha) if layer.paper else maxima.leaky_relu(x, alpha)


def _prelu_moments(layer: Layer, x: Moments) -> Moments:
    slope = per_channel(layer.weights["weight"], x.mean)
    return shortcut_leaky_relu(x, slope) if layer.paper else activations.prelu(x, slope)


RULES["leaky_relu"] = Rule(_leaky_relu_plain, _leaky_relu_moments)
RULES["prelu"] = Rule(lambda layer, x: F.prelu(x, layer.weights["weight"]), _prelu_moments)

RULES["clip"] = Rule(
    plain=lambda layer, x: x.clamp(layer.attributes["low"], layer.attributes["high"]),
    moments=lambda layer, x: activations.clip(x, **layer.attributes),
)

RULES["hardsigmoid"] = Rule(
    plain=lambda layer, x: F.hardsigmoid(x),
    moments=lambda layer, x: activations.clip(scale(x, 1 / 6, 0.5), 0.0, 1.0),
)

# The tanh form of GELU stays within 0.0005 of the exact one, so both take the same moments.
RULES["gelu"] = Rule(lambda layer, x: F.gelu(x, **layer.attributes), lambda layer, x: activations.gelu(x))
RULES["silu"] = Rule(lambda layer, x: F.silu(x), lambda layer, x: activations.silu(x))
RULES["hardswish"] = Rule(lambda layer, x: F.hardswish(x), lambda layer, x: activations.hardswish(x))


def _integrated(function: Callable[..., Tensor]) -> Rule:
    return Rule(
        plain=lambda layer, x: function(x, **layer.attributes),
        moments=lambda layer, x: activations.integrate(partial(function, **layer.attributes), x),
    )


def _sigmoid_moments(layer: Layer, x: Moments) -> Moments:
    integrated = activations.integrate(torch.sigmoid, x)
    return integrated._replace(mean=logistic_sigmoid_mean(x)) if layer.paper else integrated


RULES["sigmoid"] = Rule(lambda layer, x: torch.sigmoid(x), _sigmoid_moments)
RULES["tanh"] = _integrated(torch.tanh)
RULES["elu"] = _integrated(F.elu)
RULES["softplus"] = _integrated(F.softplus)
