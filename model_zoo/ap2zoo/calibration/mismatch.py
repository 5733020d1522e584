"""How far an AP2 pass is from sampling, as a loss to fit by."""

from typing import NamedTuple

from torch import Tensor

from ap2zoo.likelihood import Likelihood

_TINY = 1e-12


class Targets(NamedTuple):
    """What the samples say of each image, each as (images, classes)."""

    logit_means: Tensor
    logit_stds: Tensor
    margin_stds: Tensor
    probabilities: Tensor
    probability_stds: Tensor

    def take(self, rows: Tensor) -> "Targets":
        return Targets(*(part[rows] for part in self))


def targets_of(samples: Tensor, likelihood: Likelihood) -> Targets:
    """From logits shaped (images, samples, classes)."""
    probabilities = likelihood.probabilities(samples.flatten(0, 1)).view_as(samples)
    margins = likelihood.margins(samples.transpose(1, 2), probabilities.mean(1))
    return Targets(
        samples.mean(1), samples.std(1), margins.std(2), probabilities.mean(1), probabilities.std(1)
    )


def mismatch(mean: Tensor, deviations: Tensor, targets: Targets, likelihood: Likelihood) -> Tensor:
    """The probabilities and their spread are the aim; the logits' terms let confident images teach too.

    Each term is scaled so that it is of the order of 1/N for the estimate from N samples.
    """
    samples = likelihood.probabilities(mean[..., None] + deviations)
    probabilities = samples.mean(2)
    stds = _root_mean_square(samples - probabilities[..., None])
    divergence = likelihood.divergence(targets.probabilities, probabilities)
    spread = (
        (stds - targets.probability_stds).square() / (stds.detach() + targets.probability_stds + 0.01)
    ).sum(1)
    floor = 0.01 * targets.logit_stds.mean() + _TINY
    means = ((mean - targets.logit_means) / (targets.logit_stds + floor)).square().mean(1)
    logit_stds = (
        ((_root_mean_square(deviations) + floor) / (targets.logit_stds + floor)).log().square().mean(1)
    )
    margins = _root_mean_square(likelihood.margins(deviations, targets.probabilities))
    margin_stds = ((margins + floor) / (targets.margin_stds + floor)).log().square().mean(1)
    return (10 * divergence + 10 * spread + means + logit_stds + 2 * margin_stds).mean()


def _root_mean_square(deviations: Tensor) -> Tensor:
    return (deviations.square().mean(2) + _TINY).sqrt()
