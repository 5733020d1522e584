"""The maximum of two Gaussians (18, 19), and leaky ReLU as its special case (22, 24).

Gradients are written out: autograd would store a dozen temporaries a unit, and divide by zero variances.
No output comes from an in-place step, because torch.compile 2.11 silently drops the gradient of such a one.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.base import Moments, fused

_VARIANCE_FLOOR = 1e-24
_FARTHEST = 8.0  # standard deviations; the tail beyond is under 1e-15, and further out come slow denormals


class _Crossing(NamedTuple):
    """A Gaussian's terms around zero, at a = μ/σ. Working from the tail at −|a| avoids all cancellation."""

    a: Tensor
    cdf: Tensor  # Φ(a)
    density: Tensor  # φ(a)/σ
    lift: Tensor  # E max(X, 0) − max(μ, 0)
    deficit: Tensor  # Φ(a) − R(a)


def _crossing(mean: Tensor, variance: Tensor) -> _Crossing:
    std = (variance + _VARIANCE_FLOOR).sqrt_()
    a = (mean / std).clamp_(-_FARTHEST, _FARTHEST)
    distance = a.abs()
    pdf = a.square().mul_(-0.5).exp_().mul_(1 / math.sqrt(2 * math.pi))
    tail = (distance * math.sqrt(0.5)).erfc_().mul_(0.5)
    excess = pdf.addcmul(distance, tail, value=-1).clamp_min_(0)
    cdf = (0.5 - tail).copysign_(a).add_(0.5)
    return _Crossing(a, cdf, pdf.div_(std), std.mul_(excess), distance.add_(excess).mul_(excess))


class _LeakyRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        at = _crossing(mean, variance)
        bend = 1 - alpha
        out_mean = F.leaky_relu(mean, alpha).add(at.lift, alpha=bend)
        mean_square_slope = (at.cdf * (1 - alpha**2)).add_(alpha**2)
        gain = mean_square_slope.sub(at.deficit, alpha=bend**2).clamp_min_(0)
        ctx.alpha = alpha
        ctx.save_for_backward(mean, variance, out_mean, at.cdf, at.density, mean_square_slope)
        return out_mean, gain * variance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        mean, variance, out_mean, cdf, density, mean_square_slope = ctx.saved_tensors
        by_mean, by_variance = grads
        bend = 1 - ctx.alpha
        slope = (cdf * bend).add_(ctx.alpha)
        # Half of ∂σ'²/∂μ is E[f·f′] − μ'·E[f′].
        half = (mean * mean_square_slope).addcmul_(variance, density, value=1 - ctx.alpha**2)
        half.addcmul_(out_mean, slope, value=-1)
        to_mean = (by_mean * slope).addcmul_(by_variance, half, value=2)
        to_variance = (by_variance * mean_square_slope).addcmul_(
            by_mean.addcmul(by_variance, out_mean, value=-2), density, value=bend / 2
        )
        return to_mean, to_variance, None


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean1: Tensor, var1: Tensor, mean2: Tensor, var2: Tensor) -> tuple[Tensor, Tensor]:
        total = var1 + var2
        at = _crossing(mean1 - mean2, total)
        mean = torch.maximum(mean1, mean2) + at.lift
        variance = torch.lerp(var2, var1, at.cdf).addcmul_(total, at.deficit, value=-1).clamp_min(0)
        a_over_std = at.a.mul_(total.add_(_VARIANCE_FLOOR).rsqrt_())
        ctx.save_for_backward(mean1 - mean, var1, mean2 - mean, var2, at.cdf, at.density, a_over_std)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gap1, var1, gap2, var2, cdf, density, a_over_std = ctx.saved_tensors
        by_mean, by_variance = grads
        to_mean1 = (by_mean * cdf).addcmul_(by_variance, (cdf * gap1).addcmul_(var1, density), value=2)
        lifted = (by_mean * density).mul_(0.5)
        spread1 = cdf.addcmul(density, gap1.addcmul(var1, a_over_std, value=-1))
        spread2 = (1 - cdf).addcmul_(density, gap2.addcmul(var2, a_over_std))
        to_var1, to_var2 = lifted.addcmul(by_variance, spread1), lifted.addcmul(by_variance, spread2)
        return to_mean1, to_var1, by_mean - to_mean1, to_var2


@fused("Relu")
def _leaky_relu(mean: Tensor, variance: Tensor, *, alpha: float) -> Any:
    return _LeakyRelu.apply(mean, variance, alpha)  # type: ignore[no-untyped-call]


@fused("Max")
def _maximum(mean1: Tensor, variance1: Tensor, mean2: Tensor, variance2: Tensor) -> Any:
    return _Maximum.apply(mean1, variance1, mean2, variance2)  # type: ignore[no-untyped-call]


def leaky_relu(x: Moments, alpha: float = 0.0) -> Moments:
    """Exact for a Gaussian input. With `alpha` 0 it is ReLU."""
    mean, variance = _leaky_relu(x.mean, x.variance_or_zero(), alpha=alpha)
    return x.with_values(mean, variance)


def maximum(x: Moments, y: Moments) -> Moments:
    """Exact for independent Gaussians."""
    if x.variance is None and y.variance is None:
        return Moments(torch.maximum(x.mean, y.mean))
    mean, variance = _maximum(x.mean, x.variance_or_zero(), y.mean, y.variance_or_zero())
    return x.with_values(mean, variance)
