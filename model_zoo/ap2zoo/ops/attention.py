"""Attention, and the product of two matrices that both depend on the image.

The weights come from the means, and mix the values' variances by their squares. Li, Klasson, Solin and Trapp,
"Streamlining Prediction in Bayesian Deep Learning" (ICLR 2025), do the same.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ap2zoo.ir.converters import Shape, Step, UnsupportedError, Value, Weight, converts
from ap2zoo.ir.op import OPS, Layer, Noise, Op, RandomSource, Work
from ap2zoo.moments.base import Moments
from ap2zoo.moments.noise import dropout

LOWEST_SCORE = -1e9  # for a mask; the rules cannot subtract infinities
_COST_OF_A_WEIGHT = 40  # its scaling and softmax, in multiply-adds


@converts("scaled_dot_product_attention")
def _spelt_out(
    query: Value, key: Value, value: Value, attn_mask: Weight | None, dropout_p: float, **options: Any
) -> Step:
    """As a model would spell it out. `passes.attention` makes one node of either."""
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2] or len(query.shape) < 2:
        raise UnsupportedError("its queries, keys and values must have the same heads")
    if dropout_p >= 1:
        raise UnsupportedError("a rate of 1 drops everything")
    rank, shape = len(query.shape), (*query.shape[:-1], key.shape[-2])
    order = [*range(rank - 1), rank, rank - 1]
    keys = Step("permute", [key], {"order": order}, shape=(*key.shape[:-2], *key.shape[:-3:-1]))
    factor = query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    mask = torch.ones(shape[-2:], dtype=torch.bool).tril() if options["is_causal"] else None
    bias = _bias(attn_mask.tensor if attn_mask else mask)
    scores = Step("product", [query, keys], shape=shape)
    scores = Step("scale", [scores], {"factor": factor}, shape=shape)
    if bias is not None:
        scores = Step("scale", [scores], {}, {"offset": bias}, shape=shape)
    weights = Step("softmax", [scores], {"axis": rank}, shape=shape)
    if dropout_p > 0:
        weights = Step("dropout", [weights], {"rate": dropout_p, "mask_shape": list(shape)}, shape=shape)
    return Step("product", [weights, value])


def _bias(mask: Tensor | None) -> Tensor | None:
    return torch.where(mask, 0.0, -math.inf) if mask is not None and mask.dtype == torch.bool else mask


def product(x: Moments, y: Moments) -> Moments:
    """Of two independent matrices. Each term of the sum has the variance σx²·(μy² + σy²) + μx²·σy²."""
    terms = []
    if x.variance is not None:
        terms.append(x.variance @ (y.mean.square() + y.variance_or_zero()))
    if y.variance is not None:
        terms.append(x.mean.square() @ y.variance)
    return Moments(x.mean @ y.mean, sum(terms[1:], terms[0]))


OPS["product"] = Op(
    plain=lambda layer, x, y: x @ y,
    moments=lambda layer, x, y: product(x, y),
    work=lambda x, y: Work(math.prod(x) * y[-1], 0),
    steps=False,
    trainable=False,
)


def _weights_of(query: Tensor, keys: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    scores = query @ keys * scale
    return (scores if bias is None else scores + bias).softmax(-1)


def attend(
    query: Moments,
    keys: Moments,
    values: Moments,
    bias: Tensor | None = None,
    *,
    scale: float,
    rate: float = 0.0,
) -> Moments:
    """Dropout of a weight varies its term as dropout of the value would.

    Beside noisy values, the noise of queries and keys adds little and costs much, so calibration stands in for it.
    """
    weights = _weights_of(query.mean, keys.mean, scale, bias)
    mean, squares = weights @ values.mean, weights.square()
    terms = []
    if (variance := (dropout(values, rate) if rate else values).variance) is not None:
        terms.append(squares @ variance)
    if values.variance is None and (query.variance is not None or keys.variance is not None):
        centred = keys.with_values(keys.mean - keys.mean.mean(-1, keepdim=True), keys.variance)
        terms.append(
            _through_scores(
                squares * product(query, centred).variance_or_zero() * scale**2, values.mean, mean
            )
        )
    return Moments(mean, sum(terms[1:], terms[0]))


def _through_scores(strengths: Tensor, values: Tensor, mean: Tensor) -> Tensor:
    """To first order, a score moves the result by its weight times (its value − the result)."""
    total = strengths.sum(-1, keepdim=True)
    return (strengths @ values.square() - mean * (strengths @ values * 2 - mean * total)).clamp_min(0)


def _weights(layer: Layer, query: Tensor, keys: Tensor) -> Tensor:
    return _weights_of(query, keys, layer.attributes["scale"], layer.weights.get("bias"))


def _plain(layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return _weights(layer, query, keys) @ values


def _moments(layer: Layer, query: Moments, keys: Moments, values: Moments) -> Moments:
    return attend(query, keys, values, layer.weights.get("bias"), **layer.attributes)


def _sample(layer: Layer, sampler: RandomSource, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    weights = _weights(layer, query, keys)
    return sampler.dropout(weights, layer.attributes["rate"], weights.shape[1:], layer.site) @ values


def _work(query: Shape, keys: Shape, values: Shape) -> Work:
    scores = math.prod(query[:-1]) * keys[-1]
    return Work(scores * (query[-1] + values[-1] + _COST_OF_A_WEIGHT), scores)


# Both take the keys as columns: (..., channels, tokens).
OPS["attention"] = Op(plain=_plain, moments=_moments, work=_work, steps=False, trainable=True)
OPS["dropout_attention"] = Noise(
    plain=_plain,
    moments=_moments,
    sample=_sample,
    work=_work,
    describe=lambda node: f"dropout of attention weights at rate {node.attributes['rate']:.3g}",
    steps=False,
    trainable=True,
)
