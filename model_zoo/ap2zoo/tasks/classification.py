"""One class for each image, from a softmax, with a set of classes that holds the true one."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ap2zoo.calibration.accuracy import accuracy_estimate
from ap2zoo.calibration.decisions import decision_rules
from ap2zoo.calibration.head import Head, HeadInputs, amended, amendments_for
from ap2zoo.calibration.sets import conformal_scores
from ap2zoo.likelihood import Likelihood
from ap2zoo.moments.base import Moments, fused
from ap2zoo.moments.softmax import log_softmax, softmax_moments
from ap2zoo.publish.task import Task

_TINY = 1e-12


class Softmax(Likelihood):
    """Labels are class indices. `loss` also takes a teacher's probabilities."""

    name = "softmax"

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def predicted(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def log_outcomes(self, logits: Moments, paper: bool = False) -> Tensor:
        return log_softmax(logits, paper=paper)

    def loss(self, logits: Moments, labels: Tensor, weights: Tensor | None) -> Tensor:
        return F.cross_entropy(log_softmax(logits), labels, weights, reduction="sum") / len(labels)

    def balancing(self, labels: NDArray[Any], classes: int) -> NDArray[np.float32]:
        """Weights that average 1 over the images, and give each class the same total."""
        return np.asarray(
            len(labels) / (classes * np.bincount(labels, minlength=classes).clip(1)), np.float32
        )

    def judged(self, logits: Moments, labels: Tensor) -> tuple[Tensor, Tensor]:
        logs = log_softmax(logits)
        return logs.argmax(1) == labels, F.nll_loss(logs, labels, reduction="none")

    def sampled_nll(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -logits.log_softmax(1)[torch.arange(len(labels)), labels].logsumexp(1)

    def divergence(self, truth: Tensor, found: Tensor) -> Tensor:
        return (truth * ((truth + _TINY) / (found + _TINY)).log()).sum(1)

    def curvature(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        return probabilities.sum(0).diag() - probabilities.T @ probabilities

    def margins(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Each logit less that of the likeliest class."""
        return logits - logits[torch.arange(len(logits)), probabilities.argmax(1)][:, None]


SOFTMAX = Softmax()


def _ap1_outputs(logits: Tensor) -> dict[str, Tensor]:
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    entropy = (probabilities * log_probabilities).sum(1).abs()
    return {"probabilities": probabilities, "logit_means": logits, "entropy": entropy}


def _ap2_outputs(inputs: HeadInputs, head: Head | None, temperature: Tensor) -> dict[str, Tensor]:
    fields = "probabilities", "variances", "entropy", "mutual_information", "logit_means", "logit_variances"
    values = _gaussian_softmax(inputs.mean, inputs.variance, *amendments_for(inputs, head), temperature)
    return dict(zip(fields, values, strict=True))


@fused("GaussianSoftmax")
def _gaussian_softmax(
    mean: Tensor, variance: Tensor, amendments: Tensor, basis: Tensor, points: Tensor, temperature: Tensor
) -> tuple[Tensor, ...]:
    mean, deviations = amended(mean, variance, amendments, basis, points)
    logit_variances = deviations.square().mean(2) / temperature.square()
    return *softmax_moments(mean, deviations, temperature), mean / temperature, logit_variances


_PROMISES = conformal_scores, decision_rules, accuracy_estimate
CLASSIFICATION = Task("classification", SOFTMAX, _ap1_outputs, _ap2_outputs, _PROMISES)
