"""Any number of classes for each image, each from a sigmoid of its own."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ap2zoo.calibration.head import Head, HeadInputs, spread_logits
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.base import Moments
from ap2zoo.moments.sigmoid import sigmoid_and_entropy, sigmoid_moments
from ap2zoo.publish.task import Task

_LOGISTIC_VARIANCE = math.pi**2 / 3
_TINY = 1e-12


class Sigmoids(Likelihood):
    """Labels are booleans (images, classes). An image's NLL is the sum over its classes."""

    name = "sigmoid"

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def predicted(self, logits: Tensor) -> Tensor:
        return logits > 0

    def log_outcomes(self, logits: Moments, paper: bool = False) -> Tensor:
        """Each class's presence, then each one's absence."""
        expected = _expected_logits(logits)
        return F.logsigmoid(torch.cat([expected, -expected], 1))

    def loss(self, logits: Moments, labels: Tensor, weights: Tensor | None) -> Tensor:
        losses = _losses(_expected_logits(logits), labels)
        return (
            (losses if weights is None else losses * torch.where(labels, weights[0], weights[1]))
            .sum(1)
            .mean()
        )

    def balancing(self, labels: NDArray[Any], classes: int) -> NDArray[np.float32]:
        """Weights for the images with each class and for those without it, which give both the same total."""
        counts = np.stack([labels.sum(0), (~labels).sum(0)])
        return np.asarray(len(labels) / (2 * counts.clip(1)), np.float32)

    def judged(self, logits: Moments, labels: Tensor) -> tuple[Tensor, Tensor]:
        expected = _expected_logits(logits)
        return ((expected > 0) == labels).all(1), _losses(expected, labels).sum(1)

    def sampled_nll(self, logits: Tensor, labels: Tensor) -> Tensor:
        of_label = (logits * torch.where(labels, 1.0, -1.0)[..., None]).sigmoid_().mean(2)
        return -of_label.clamp_min(1e-37).log().sum(1)

    def curvature(self, logits: Tensor) -> Tensor:
        return torch.diag((logits.sigmoid() * (-logits).sigmoid()).sum(0))

    def divergence(self, truth: Tensor, found: Tensor) -> Tensor:
        truth, found = (torch.cat([p, (1 - p).clamp_min(2**-25)], 1) for p in (truth, found))
        return (truth * ((truth + _TINY) / (found + _TINY)).log()).sum(1)

    def margins(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        return logits


def _expected_logits(logits: Moments) -> Tensor:
    """Their sigmoid is the paper's approximation of E sigmoid, as training's softmax is for two classes."""
    if logits.variance is None:
        return logits.mean
    return logits.mean * (1 + logits.variance / _LOGISTIC_VARIANCE).rsqrt()


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")


def _ap1_outputs(logits: Tensor) -> dict[str, Tensor]:
    probabilities, entropies = sigmoid_and_entropy(logits)
    return {"probabilities": probabilities, "logit_means": logits, "entropy": entropies.sum(1)}


def _ap2_outputs(inputs: HeadInputs, head: Head | None, temperature: Tensor) -> dict[str, Tensor]:
    mean, deviations = spread_logits(inputs, head)
    # A sigmoid reads one logit, so it does not matter how they move together.
    mean = mean / temperature
    variance = deviations.square().sum(2) / (deviations.shape[2] * temperature.square())
    return {**sigmoid_moments(mean, variance)._asdict(), "logit_means": mean, "logit_variances": variance}


MULTILABEL = Task("multilabel", Sigmoids(), _ap1_outputs, _ap2_outputs, (), several_labels=True)
