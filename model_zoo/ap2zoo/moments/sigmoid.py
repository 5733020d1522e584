"""The sigmoids of Gaussian logits, as a multi-label model serves them."""

from typing import NamedTuple

import torch
from torch import Tensor

# The trapezoid rule. Unlike Gauss-Hermite, it stays accurate when a wide logit makes the sigmoid a step.
_REACH, _POINTS = 6.0, 61


class SigmoidMoments(NamedTuple):
    probabilities: Tensor  # (images, classes)
    variances: Tensor  # (images, classes)
    entropy: Tensor  # (images,), summed over the classes
    mutual_information: Tensor  # likewise


def sigmoid_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Spelt out, because onnxruntime's Sigmoid has no correct digit below 1e-7."""
    size = logits.abs()
    odds = (-size).exp()  # of the less likely answer, so that nothing overflows
    total = odds + 1
    return logits.clamp_max(0).exp() / total, total.log() + size * odds / total


def sigmoid_moments(mean: Tensor, variance: Tensor) -> SigmoidMoments:
    points = torch.linspace(-_REACH, _REACH, _POINTS)
    weights = (-points.square() / 2).softmax(0)
    samples, entropies = sigmoid_and_entropy(mean.unsqueeze(2) + variance.sqrt().unsqueeze(2) * points)
    probabilities = (samples * weights).sum(2).clamp_max(1)
    variances = ((samples - probabilities.unsqueeze(2)).square() * weights).sum(2)
    entropy = _surprise(probabilities) + _surprise(1 - probabilities)
    information = (entropy - (entropies * weights).sum(2)).sum(1).clamp_min(0)
    return SigmoidMoments(probabilities, variances, entropy.sum(1), information)


def _surprise(probabilities: Tensor) -> Tensor:
    """−p log p."""
    return (probabilities * probabilities.clamp_min(1e-30).log()).abs()
