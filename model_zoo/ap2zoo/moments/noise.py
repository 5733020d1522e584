"""Sources of noise."""

from torch import Tensor

from ap2zoo.moments.base import Moments, fused


def dropout(x: Moments, rate: float, *, shared_by_pixels: bool = False) -> Moments:
    """Scaled Bernoulli noise keeps the mean and gives variance (σ² + pμ²) / (1 − p)."""
    if x.variance is None:
        return Moments(x.mean, _first_dropout(x.mean, rate=rate), float(shared_by_pixels))
    # Old and new noise count as equally strong here; calibration fits the true share for each channel.
    coherence = (x.coherence + shared_by_pixels) / 2
    channels = None if shared_by_pixels else x.channels
    return Moments(x.mean, _dropout(x.mean, x.variance, rate=rate), coherence, channels)


@fused("FirstDropout")
def _first_dropout(mean: Tensor, *, rate: float) -> Tensor:
    return mean.square() * (rate / (1 - rate))


@fused("Dropout")
def _dropout(mean: Tensor, variance: Tensor, *, rate: float) -> Tensor:
    return variance.addcmul(mean, mean, value=rate) / (1 - rate)
