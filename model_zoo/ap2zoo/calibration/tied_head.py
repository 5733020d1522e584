"""A head with few free weights, for when the images are too few to fit a whole one.

A channel's noise reaches the logits along its column of the classifier's weights. So where a channel is noisier than
usual, the logits move together along that column, and only the direction among the points is left to fit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ap2zoo.calibration.head import Head, HeadInputs
from ap2zoo.ir.network import Network
from ap2zoo.ir.op import OPS, Weighted

_MOST_HIDDEN = 600  # there is a hidden unit for each class and direction
_LEAST_SPREAD = 0.1  # of its mean, or noise that is the same for all images would magnify rounding
_TINY = 1e-20


class TiedHead(NamedTuple):
    base: Head
    columns: Tensor  # (classes, channels)
    shares: Tensor  # (channels,): of an average image's noise
    directions: Tensor  # (rank, channels)

    def fitted(self) -> tuple[Tensor, ...]:
        return self.directions, self.base.shift_bias, self.base.scale_bias, self.base.mixing_bias

    def head(self) -> Head:
        """Each hidden unit is one entry of the mixing."""
        of_stds = (self.columns[:, None] * self.directions).flatten(0, 1)
        # Noise that grows in all channels alike changes no correlation.
        of_stds = of_stds - (of_stds @ self.shares)[:, None]
        return self.base._replace(hidden_weight=torch.cat([torch.zeros_like(of_stds), of_stds], 1))


def tied_head(network: Network, inputs: HeadInputs, start: Head) -> TiedHead | None:
    """With the biases of `start`. None if the classes are many, or the classifier reads more than channels."""
    matrices = [node.weights["weight"] for node in network.nodes if isinstance(OPS[node.op], Weighted)]
    weight = network.weights[matrices[-1]].flatten(1) if matrices else torch.empty(0)
    stds = inputs.features.chunk(2, 1)[1]
    classes, channels, rank = inputs.mean.shape[1], stds.shape[1], len(start.basis)
    hidden = classes * rank
    if weight.shape != (classes, channels) or hidden > _MOST_HIDDEN:
        return None
    base = start.copied()._replace(
        feature_centre=inputs.features.mean(0),
        feature_scale=torch.ones(2 * channels),
        hidden_bias=torch.zeros(hidden),
        shift_weight=torch.zeros(classes, hidden),
        scale_weight=torch.zeros(classes, hidden),
        mixing_weight=torch.eye(hidden),
    )
    spreads = stds.std(0).maximum(_LEAST_SPREAD * stds.mean(0))
    columns = weight / ((weight * spreads).square().sum(1, keepdim=True) + _TINY).sqrt()
    return TiedHead(base, columns, stds.mean(0) / (stds.mean(0).sum() + _TINY), torch.zeros(rank, channels))
