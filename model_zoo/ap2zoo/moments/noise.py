"""Sources of noise."""

from typing import Any

from torch import Tensor

from ap2zoo.moments.affine import apply_weights
from ap2zoo.moments.base import Moments, fused

# Two pixels share a kernel's noise as far as their patches are alike: a third of it if they are independent
# rectified units, and all of it on a plain background. Calibration fits the share.
_KERNEL_COHERENCE = 0.5
# A channel's mask adds up over a kernel's taps as if they were one only where the channel is even. Rectified maps
# are patchy, and taking all of it as shared overstates the variance fivefold within a ResNet's last stage.
PATCHY_COHERENCE = 0.5


def dropout(x: Moments, rate: float, *, shared_by_pixels: bool = False) -> Moments:
    """Scaled Bernoulli noise keeps the mean and gives variance (σ² + pμ²) / (1 − p)."""
    if x.variance is None:
        return Moments(x.mean, _first_dropout(x.mean, rate=rate), float(shared_by_pixels))
    return _with_noise(x, x.mean, _dropout(x.mean, x.variance, rate=rate), float(shared_by_pixels))


def gaussian_dropout(
    x: Moments, std: Tensor | float, level: float = 1.0, *, shared_by_pixels: bool = False
) -> Moments:
    """x·(level + std·ε) has the variance level²σ² + std²(μ² + σ²)."""
    variance = _mean_square(x) * (std * std)
    if x.variance is not None:
        variance = variance + x.variance * level**2
    return _with_noise(x, x.mean if level == 1 else x.mean * level, variance, float(shared_by_pixels))


def gaussian_noise(x: Moments, std: Tensor | float, *, shared_by_pixels: bool = False) -> Moments:
    """x + std·ε."""
    return _with_noise(x, x.mean, x.variance_or_zero() + std * std, float(shared_by_pixels))


def weight_noise(output: Moments, x: Moments, weight_variance: Tensor, **geometry: Any) -> Moments:
    """`output` is that of the mean weights on `x`. Independent noise on them adds Σ σ_w²·(μ² + σ²)."""
    added = apply_weights(_mean_square(x), weight_variance, **geometry)
    variance = added if output.variance is None else added + output.variance
    return _with_noise(output, output.mean, variance, _KERNEL_COHERENCE * (weight_variance.ndim == 4))


def _mean_square(x: Moments) -> Tensor:
    return x.mean.square() if x.variance is None else x.mean.square() + x.variance


def _with_noise(x: Moments, mean: Tensor, variance: Tensor, coherence: float) -> Moments:
    """Old and new noise count as equally strong here; calibration fits the true share for each channel."""
    if x.variance is None:
        return Moments(mean, variance, coherence)
    return Moments(mean, variance, (x.coherence + coherence) / 2, None if coherence else x.channels)


@fused("FirstDropout")
def _first_dropout(mean: Tensor, *, rate: float) -> Tensor:
    return mean.square() * (rate / (1 - rate))


@fused("Dropout")
def _dropout(mean: Tensor, variance: Tensor, *, rate: float) -> Tensor:
    return variance.addcmul(mean, mean, value=rate) / (1 - rate)
