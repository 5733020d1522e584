"""The softmax of Gaussian logits: the paper's closed form for training, and quadrature for serving."""

from functools import cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ap2zoo.moments.activations import floored_std
from ap2zoo.moments.base import Moments
from ap2zoo.moments.categorical import MOST_FOR_PAIRS, log_argmax, with_gumbel_noise

POINTS = 256
_TRAINING_POINTS = 64


def log_softmax(logits: Moments, *, paper: bool = False) -> Tensor:
    """log E softmax, as the argmax of logits with the Gumbel variance π²/6 added to each.

    By (13), normalised to sum to 1; with `paper`, by (15), of logits centred on their mean. With many classes (13)
    is both dear and far off, so those are integrated at fixed points instead.
    """
    if logits.variance is None:
        return logits.mean.log_softmax(-1)
    classes = logits.mean.shape[-1]
    if paper or classes <= MOST_FOR_PAIRS:
        return log_argmax(with_gumbel_noise(logits), logits.mean.ndim - 1, paper=paper)
    deviations = floored_std(logits)[..., None] * _training_points(classes).to(logits.mean)
    return (logits.mean[..., None] + deviations).log_softmax(-2).logsumexp(-1).log_softmax(-1)


@cache
def _training_points(classes: int) -> Tensor:
    return normal_points(classes, _TRAINING_POINTS)


def normal_points(dimensions: int, count: int = POINTS) -> Tensor:
    """Fixed quasi-random standard normal points, (dimensions, count), in opposite pairs.

    Where there are enough points, they are whitened so that their covariance is exactly the identity.
    """
    half = count // 2
    uniform = SobolEngine(dimensions, scramble=True, seed=0).draw(half, dtype=torch.float64).T
    points = torch.special.ndtri(uniform.clamp(0.25 / half, 1 - 0.25 / half))
    if dimensions <= half:
        left, _, right = torch.linalg.svd(points, full_matrices=False)
        points = left @ right
    points = points / points.square().mean(1, keepdim=True).sqrt()
    return torch.cat([points, -points], 1).float()


def softmax_moments(mean: Tensor, deviations: Tensor, temperature: Tensor) -> tuple[Tensor, ...]:
    """Probabilities, their variances, entropy and mutual information over logits at `mean + deviations`.

    `mean` is (images, classes) and `deviations` is (images, classes, points).
    """
    log_samples = ((mean[..., None] + deviations) / temperature).log_softmax(1)
    samples = log_samples.exp()
    probabilities = samples.mean(2)
    variances = (samples - probabilities[..., None]).square().mean(2)
    entropy = -(probabilities * probabilities.clamp_min(1e-30).log()).sum(1)
    expected_entropy = -(samples * log_samples).sum(1).mean(1)
    return probabilities, variances, entropy, (entropy - expected_entropy).clamp_min(0)
