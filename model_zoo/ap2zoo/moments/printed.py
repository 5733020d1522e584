"""The paper's shortcuts for maxima, as printed. The `paper` setting selects them; the defaults are closer."""

from torch import Tensor

from ap2zoo.moments.activations import VARIANCE_FLOOR
from ap2zoo.moments.base import Moments
from ap2zoo.moments.categorical import LOGISTIC_VARIANCE, log_argmax
from ap2zoo.moments.maxima import leaky_relu

_T = 0.3758  # of (25)
_A, _B = -1.33751, 0.886763  # of (21)
_LEAST_SHARE = 1e-6


def shortcut_leaky_relu(x: Moments, alpha: float | Tensor = 0.0) -> Moments:
    """The exact mean (22), and the variance σ²·(α² + (1 − α²)·S(a/t)) of (25)."""
    variance = x.variance_or_zero()
    mean = leaky_relu(x).mean * (1 - alpha) + x.mean * alpha
    passing = (x.mean * (variance + VARIANCE_FLOOR).rsqrt() / _T).sigmoid()
    return x.with_values(mean, variance * (passing * (1 - alpha * alpha) + alpha * alpha))


def one_shot_maximum(x: Moments, axis: int) -> Moments:
    """(20) and (21), which take the units along `axis` as logistic. The argmax probabilities are by (13)."""
    variance, q = x.variance_or_zero(), log_argmax(x, axis).exp()
    inside = q.clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
    log_q, log_rest = inside.log(), (1 - inside).log()
    entropy_over_q = -log_q - log_rest * (1 - inside) / inside
    winning = x.mean + ((variance + VARIANCE_FLOOR) / LOGISTIC_VARIANCE).sqrt() * entropy_over_q  # μ̂
    mean = (q * winning).sum(axis)
    within = variance * ((log_q - log_rest) * _B + _A).sigmoid()
    return Moments(mean, (within + q * (winning - mean.unsqueeze(axis)).square()).sum(axis))
