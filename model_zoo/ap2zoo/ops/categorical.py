"""Rules for steps, argmax and softmax, and for the stochastic units that they make with noise."""

import torch
from torch import Tensor

from ap2zoo.moments import categorical
from ap2zoo.moments.activations import normal_cdf
from ap2zoo.moments.base import Moments
from ap2zoo.ops.table import RULES, Layer, Rule, Sampler

_LEAST_UNIFORM = 1e-7


def _step(x: Tensor, at_zero: float) -> Tensor:
    return (x.sign() + at_zero).clamp(0, 1)


def _one_hot(x: Tensor, axis: int) -> Tensor:
    """Of equal units the first wins, as in torch."""

    def largest(values: Tensor) -> Tensor:
        return _step(values - values.amax(axis, keepdim=True), 1.0)

    ranks = torch.arange(x.shape[axis], 0, -1, dtype=x.dtype, device=x.device)
    return largest(largest(x) * ranks.reshape(-1, *[1] * (x.ndim - axis - 1)))


RULES["heaviside"] = Rule(
    plain=lambda layer, x: _step(x, **layer.attributes),
    moments=lambda layer, x: categorical.heaviside(x, **layer.attributes, paper=layer.paper),
)

RULES["argmax"] = Rule(
    plain=lambda layer, x: _one_hot(x, **layer.attributes),
    moments=lambda layer, x: categorical.argmax(x, **layer.attributes, paper=layer.paper),
)

RULES["softmax"] = Rule(
    plain=lambda layer, x: x.softmax(layer.attributes["axis"]),
    moments=lambda layer, x: categorical.softmax(x, **layer.attributes, paper=layer.paper),
)


def _uniform(layer: Layer, sampler: Sampler, like: Tensor) -> Tensor:
    return normal_cdf(sampler.normal(like, layer.site)).clamp(_LEAST_UNIFORM, 1 - _LEAST_UNIFORM)


# Its input is the probability of a 1. After a sigmoid, it is the paper's step with logistic noise.
RULES["bernoulli"] = Rule(
    plain=lambda layer, p: p.clamp(0, 1),
    moments=lambda layer, p: categorical.binary(Moments(p.mean), p.mean.clamp(0, 1)),
    sample=lambda layer, sampler, p: _step(p - _uniform(layer, sampler, p), 0.0),
)

# Its input is logits, and it gives a one-hot draw from their softmax.
RULES["categorical"] = Rule(
    plain=RULES["softmax"].plain,
    moments=lambda layer, x: categorical.argmax(
        categorical.with_gumbel_noise(Moments(x.mean, x.variance)), **layer.attributes, paper=layer.paper
    ),
    sample=lambda layer, sampler, x: _one_hot(
        x - (-_uniform(layer, sampler, x).log()).log(), **layer.attributes
    ),
)
