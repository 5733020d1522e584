"""How unusual an image is: the Mahalanobis distance of its pooled activations to the nearest class."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.calibration.head import pooled
from ap2zoo.graph.anatomy import feature_maps
from ap2zoo.graph.network import Network
from ap2zoo.moments.base import Moments

_MAX_LAYERS = 6
_MAX_RANK = 128
_FOLDS = 5
_QUANTILES = 501


class Novelty(NamedTuple):
    """Whitening shrinks the few directions of large variance, and treats all others alike."""

    centre: Tensor  # (features,)
    scale: Tensor  # (features,)
    shrinkage: Tensor  # (rank, features); the whitening matrix is I − shrinkageᵀ·shrinkage
    class_centres: Tensor  # (classes, features), whitened


def novelty_features(network: Network, values: Mapping[str, Moments]) -> Tensor:
    """Channel means of up to six layers, spread evenly and ending at the last."""
    names = feature_maps(network)
    names = names[1:] if len(names) > 1 else names or [network.output.name]
    chosen = np.unique(np.linspace(len(names) - 1, 0, _MAX_LAYERS).round().astype(int))
    return torch.cat([pooled(values[names[index]].mean) for index in chosen], 1)


def distance(features: Tensor, novelty: Novelty) -> Tensor:
    """The squared distance to the nearest class."""
    whitened = _whiten(features, novelty)
    centres = novelty.class_centres
    nearest = F.linear(whitened, centres * -2, centres.square().sum(1)).amin(1)
    return whitened.square().sum(1) + nearest


def _whiten(features: Tensor, novelty: Novelty) -> Tensor:
    standardised = (features - novelty.centre) * novelty.scale
    return standardised - F.linear(standardised, novelty.shrinkage) @ novelty.shrinkage


def fit_novelty(features: Tensor, classes: Tensor) -> tuple[Novelty, list[float]]:
    """The fit, and the quantiles of familiar images' distances.

    An image looks less unusual to a fit that has seen it, so the quantiles are cross-validated.
    """
    fold = torch.arange(len(features)) % _FOLDS
    unseen = [
        distance(features[fold == k], _fit(features[fold != k], classes[fold != k])) for k in range(_FOLDS)
    ]
    quantiles = np.quantile(torch.cat(unseen).numpy(), np.linspace(0, 1, _QUANTILES))
    return _fit(features, classes), [float(f"{value:.7g}") for value in quantiles]


def _fit(features: Tensor, classes: Tensor) -> Novelty:
    present, index = classes.unique(return_inverse=True)
    centres = torch.stack([features[classes == label].mean(0) for label in present])
    residuals = (features - centres[index]).double()
    std = residuals.std(0)
    scale = 1 / (std + 0.1 * std.mean() + 1e-9)
    _, singular, directions = torch.linalg.svd(residuals * scale, full_matrices=False)
    variances = singular.square() / len(features)
    dimensions = features.shape[1]
    rank = max(min(_MAX_RANK, dimensions // 2, len(features) // 8), 1)
    rest = variances[rank:].sum() / max(dimensions - rank, 1) + 1e-6
    shrinkage = directions[:rank] * (1 - (rest / variances[:rank]).sqrt()).clamp_min(0).sqrt()[:, None]
    novelty = Novelty(features.mean(0), (scale / rest.sqrt()).float(), shrinkage.float(), centres)
    return novelty._replace(class_centres=_whiten(centres, novelty))
