"""From the logits' moments to their joint distribution, as deviations at fixed quasi-random points.

AP2 gives each logit a variance, but probabilities depend on differences of logits, and so on how they move
together. That depends on the image, so a small fitted network reads it off the last hidden layer.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.ir.anatomy import feature_maps
from ap2zoo.ir.network import Network
from ap2zoo.moments.activations import floored_std
from ap2zoo.moments.base import Moments
from ap2zoo.moments.softmax import POINTS, normal_points

_HIDDEN = 64
_MAX_RANK = 12
_VARIANCE_FLOOR = 1e-20


class HeadInputs(NamedTuple):
    mean: Tensor  # (images, classes)
    variance: Tensor  # (images, classes)
    features: Tensor  # (images, features)


class Head(NamedTuple):
    points: Tensor  # (classes, points), with the logits' average correlation
    basis: Tensor  # (rank, points): the directions in which an image may depart from that
    feature_centre: Tensor
    feature_scale: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor
    shift_weight: Tensor
    shift_bias: Tensor
    scale_weight: Tensor
    scale_bias: Tensor
    mixing_weight: Tensor
    mixing_bias: Tensor

    def fitted(self) -> tuple[Tensor, ...]:
        return self[self._fields.index("hidden_weight") :]

    def hidden_layer(self) -> tuple[Tensor, Tensor]:
        """Its weight and bias, for features that are not standardised."""
        weight = self.hidden_weight * self.feature_scale
        return weight, self.hidden_bias - (weight * self.feature_centre).sum(1)

    def copied(self) -> "Head":
        return Head(*(part.detach().clone() for part in self))


def pooled(values: Tensor) -> Tensor:
    """One number a channel, as (images, channels)."""
    if values.ndim == 4:
        return F.avg_pool2d(values, list(values.shape[2:])).reshape(-1, values.shape[1])
    return values.mean(1) if values.ndim == 3 else values


def head_inputs(network: Network, values: Mapping[str, Moments]) -> HeadInputs:
    logits = values[network.output.name]
    last = next((values[name] for name in feature_maps(network)[-1:] if name in values), logits)
    channels = last.map(pooled)
    return HeadInputs(
        logits.mean, logits.variance_or_zero(), torch.cat([channels.mean, floored_std(channels)], 1)
    )


def spread_logits(inputs: HeadInputs, head: Head | None) -> tuple[Tensor, Tensor]:
    """Means (images, classes) and deviations (images, classes, points). With no head, logits are independent."""
    return amended(inputs.mean, inputs.variance, *amendments_for(inputs, head))


def amendments_for(inputs: HeadInputs, head: Head | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each logit's shift, log scale and mixing as (images, classes, 2 + rank); the basis; and the points."""
    classes = inputs.mean.shape[1]
    if head is None:
        nothing = torch.zeros_like(inputs.mean).unsqueeze(2).expand(-1, -1, 3)
        return nothing, torch.zeros(1, POINTS), normal_points(classes)

    def by_class(*parts: Tensor) -> Tensor:
        rest = parts[0].shape[1:]
        return torch.cat([part.reshape(classes, -1, *rest) for part in parts], 1).reshape(-1, *rest)

    # Standardising and joining the weights cost nothing when serving.
    hidden = F.linear(inputs.features, *head.hidden_layer()).tanh()  # bounds the amendments of any image
    amendments = F.linear(
        hidden,
        by_class(head.shift_weight, head.scale_weight, head.mixing_weight),
        by_class(head.shift_bias, head.scale_bias, head.mixing_bias),
    )
    return amendments.reshape(-1, classes, 2 + head.basis.shape[0]), head.basis, head.points


def amended(
    mean: Tensor, variance: Tensor, amendments: Tensor, basis: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    # Slices, since an index cannot be recorded, and a task may use this outside a fused op.
    shift, log_scale = (amendments[:, :, at : at + 1].reshape(-1, mean.shape[1]) for at in (0, 1))
    mixing = amendments[:, :, 2:]
    std = (variance + _VARIANCE_FLOOR).sqrt()
    return mean + std * shift, (std * log_scale.exp()).unsqueeze(2) * (mixing @ basis + points)


def blended(first: Head, second: Head, share: float) -> Head:
    """One head that averages the amendments of two with the same points. The second has this `share`."""
    weight, bias = map(torch.cat, zip(first.hidden_layer(), second.hidden_layer(), strict=True))
    outputs = {}
    for field in Head._fields[Head._fields.index("shift_weight") :]:
        one, other = getattr(first, field) * (1 - share), getattr(second, field) * share
        outputs[field] = one + other if one.ndim == 1 else torch.cat([one, other], 1)
    centre, scale = torch.zeros_like(first.feature_centre), torch.ones_like(first.feature_scale)
    return Head(first.points, first.basis, centre, scale, weight, bias, **outputs)


def initial_head(inputs: HeadInputs, samples: Tensor, *, final: bool = False) -> Head:
    """A head that amends nothing but the average correlation and scale of `samples` (images, samples, classes).

    A `final` one will not be fitted, so it is as small as a head can be.
    """
    hidden, most_rank = (1, 1) if final else (_HIDDEN, _MAX_RANK)
    classes, features = inputs.mean.shape[1], inputs.features.shape[1]
    deviations = (samples - samples.mean(1, keepdim=True)).double()
    spreads = deviations.var(1).add(_VARIANCE_FLOOR).sqrt()
    standardised = (deviations / spreads[:, None]).flatten(0, 1)
    freedom = len(standardised) - len(samples)  # each image's mean was taken from its own samples
    eigenvalues, directions = torch.linalg.eigh(standardised.T @ standardised / freedom)
    # The first quasi-random coordinates are the most even, so the largest directions get them.
    root = (directions * eigenvalues.clamp_min(0).sqrt()).flip(1).float()
    points, rank = normal_points(classes), min(classes, most_rank)
    feature_std = inputs.features.std(0)
    return Head(
        points=root @ points,
        basis=points[:rank].clone(),
        feature_centre=inputs.features.mean(0),
        feature_scale=1 / (feature_std + 0.1 * feature_std.mean() + 1e-6),
        hidden_weight=torch.randn(hidden, features) * (0.5 / features**0.5),
        hidden_bias=torch.zeros(hidden),
        shift_weight=torch.zeros(classes, hidden),
        shift_bias=torch.zeros(classes),
        scale_weight=torch.zeros(classes, hidden),
        scale_bias=(spreads / (inputs.variance + _VARIANCE_FLOOR).sqrt()).log().quantile(0.5, 0).float(),
        mixing_weight=torch.zeros(classes * rank, hidden),
        mixing_bias=torch.zeros(classes * rank),
    )
