"""How unusual an image is: the Mahalanobis distance of its pooled activations to the nearest class."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.calibration.head import pooled
from ap2zoo.ir.anatomy import feature_maps
from ap2zoo.ir.network import Network
from ap2zoo.moments.base import Moments, fused

_MAX_LAYERS = 4
_MAX_RANK = 64
_LOG_FLOOR = 0.04  # of a typical activation
_FOLDS = 5
_QUANTILES = 501


class Novelty(NamedTuple):
    """The precision matrix is I − PᵀP: a few directions of large variance count less, and all others alike."""

    offset: Tensor  # (features,); keeps the logarithm's argument positive
    floor: Tensor  # ()
    centre: Tensor  # (features,)
    scale: Tensor  # (features,)
    projection: Tensor  # P, (rank, features)
    class_weight: Tensor  # (classes, features); with `class_bias`, the terms that depend on the class
    class_bias: Tensor  # (classes,)


def novelty_features(network: Network, values: Mapping[str, Moments]) -> Tensor:
    """Channel means of a few layers, spread evenly over the last three quarters of the network."""
    names = feature_maps(network)
    names = names[1:] if len(names) > 1 else names or [network.output.name]
    chosen = np.unique(np.linspace(len(names) - 1, len(names) // 4, _MAX_LAYERS).round().astype(int))
    layers = [values[names[index]].mean for index in chosen]
    # Joining the maps before flattening them saves a node for each.
    maps = [F.avg_pool2d(layer, list(layer.shape[2:])) for layer in layers if layer.ndim == 4]
    parts = [torch.cat(maps, 1).reshape(-1, sum(part.shape[1] for part in maps))] if maps else []
    return torch.cat(parts + [pooled(layer) for layer in layers if layer.ndim != 4], 1)


def distance(features: Tensor, novelty: Novelty) -> Tensor:
    """The squared distance to the nearest class."""
    nearest: Tensor = _nearest_class(features, *novelty)
    return nearest


@fused("NearestClass")
def _nearest_class(features: Tensor, *fitted: Tensor) -> Tensor:
    novelty = Novelty(*fitted)
    x = (_logarithms(features, novelty.offset, novelty.floor) - novelty.centre) * novelty.scale
    nearest = F.linear(x, novelty.class_weight, novelty.class_bias).amin(1)
    return x.square().sum(1) - F.linear(x, novelty.projection).square().sum(1) + nearest


def _logarithms(features: Tensor, offset: Tensor, floor: Tensor) -> Tensor:
    """Rectified activations are skewed; their logarithms are closer to the Gaussians that are fitted."""
    return torch.maximum(features + offset, floor).log()


def fit_novelty(features: Tensor, classes: Tensor) -> tuple[Novelty, list[float]]:
    """The fit, and the quantiles of familiar images' distances.

    An image looks less unusual to a fit that has seen it, so the quantiles are cross-validated.
    """
    # A class too small to appear in every fold's fit joins the other small ones.
    classes = classes.where(classes.bincount()[classes] >= _FOLDS, -1)
    fold = torch.arange(len(features)) % _FOLDS
    unseen = [
        distance(features[fold == k], _fit(features[fold != k], classes[fold != k])) for k in range(_FOLDS)
    ]
    quantiles = np.quantile(torch.cat(unseen).numpy(), np.linspace(0, 1, _QUANTILES))
    return _fit(features, classes), [float(f"{value:.7g}") for value in quantiles]


def _fit(features: Tensor, classes: Tensor) -> Novelty:
    floor = _LOG_FLOOR * features.abs().mean() + 1e-12
    # A feature that can be negative is moved far from zero, where the logarithm is nearly straight.
    offset = floor - 3 * features.amin(0).clamp_max(0)
    features = _logarithms(features, offset, floor)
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
    projection = directions[:rank] * (1 - rest / variances[:rank]).clamp_min(0).sqrt()[:, None]
    centre, scale = features.mean(0), scale / rest.sqrt()
    standardised = (centres - centre) * scale
    precise = standardised - standardised @ projection.T @ projection
    parts = offset, floor, centre, scale, projection, -2 * precise, (standardised * precise).sum(1)
    return Novelty(*(part.float() for part in parts))
