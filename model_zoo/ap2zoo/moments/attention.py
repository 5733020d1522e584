"""Attention: the weights come from the means, and mix the values' variances by their squares.

Li, Klasson, Solin and Trapp, "Streamlining Prediction in Bayesian Deep Learning" (ICLR 2025), do the same.
"""

from torch import Tensor

from ap2zoo.moments.base import Moments
from ap2zoo.moments.noise import dropout

LOWEST_SCORE = -1e9  # for a mask; the rules cannot subtract infinities


def product(x: Moments, y: Moments) -> Moments:
    """Of two independent matrices. Each term of the sum has the variance σx²·(μy² + σy²) + μx²·σy²."""
    terms = []
    if x.variance is not None:
        terms.append(x.variance @ (y.mean.square() + y.variance_or_zero()))
    if y.variance is not None:
        terms.append(x.mean.square() @ y.variance)
    return Moments(x.mean @ y.mean, sum(terms[1:], terms[0]))


def weights_of(query: Tensor, keys: Tensor, scale: float, bias: Tensor | None) -> Tensor:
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
    weights = weights_of(query.mean, keys.mean, scale, bias)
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
