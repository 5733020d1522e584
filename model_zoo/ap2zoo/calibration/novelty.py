"""How unusual an image is: a weighted sum of three signs of it.

The Mahalanobis distance of several layers' activations finds damage and other kinds of picture. The relative distance
of the last layer's (RMDS++; Müller and Hein, 2025) and a small largest logit find new classes among similar ones.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ap2serve.promises.scores import Floats
from ap2zoo.calibration.head import pooled
from ap2zoo.calibration.mahalanobis import Absolute, Relative, fit_absolute, fit_relative
from ap2zoo.ir.anatomy import watched_maps
from ap2zoo.ir.network import Network

_RELATIVE_WEIGHT, _LOGIT_WEIGHT = 0.25, 0.5  # against 1 for the absolute distance, at equal spreads
_DOUBTFUL_SHARE = 0.1
_FOLDS = 5
_QUANTILES = 501


class Features(NamedTuple):
    layers: Tensor  # (images, features)
    last: Tensor  # (images, features)
    logits: Tensor  # (images, classes), with no temperature

    def take(self, rows: Tensor) -> "Features":
        return Features(*(part[rows] for part in self))


class Novelty(NamedTuple):
    absolute: Absolute
    relative: Relative  # already weighted
    logit_weight: float


def novelty_features(network: Network, values: Mapping[str, Tensor]) -> Features:
    """Channel means. `values` are a plain pass's, or the means of an AP2 pass."""
    layers = [values[name] for name in watched_maps(network)]
    last = pooled(layers[-1])
    # Joining the maps before flattening them saves a node for each.
    maps = [F.avg_pool2d(layer, list(layer.shape[2:])) for layer in layers[:-1] if layer.ndim == 4]
    parts = [torch.cat(maps, 1).reshape(-1, sum(part.shape[1] for part in maps))] if maps else []
    parts += [pooled(layer) for layer in layers[:-1] if layer.ndim != 4]
    return Features(torch.cat([*parts, last], 1), last, values[network.output.name])


def distance(features: Features, novelty: Novelty) -> Tensor:
    """Larger for a more unusual image. Only its rank among familiar images has a meaning."""
    absolute, relative, lead = _signs(features, novelty.absolute, novelty.relative)
    return absolute + relative - lead * novelty.logit_weight


def fit_novelty(features: Features) -> tuple[Novelty, Tensor]:
    """The fit, and each image's distance under a fit that has not seen it, since one that has finds it too usual."""
    # Predicted classes serve as well as labels, and are there without them.
    classes = features.logits.argmax(1)
    # A class too small to appear in every fold's fit joins the other small ones.
    classes = classes.where(classes.bincount()[classes] >= _FOLDS, -1)
    typical = _typical(_lead(features.logits), classes)

    def fit(rows: Tensor) -> tuple[Absolute, Relative]:
        return fit_absolute(features.layers[rows], classes[rows]), fit_relative(
            features.last[rows], classes[rows]
        )

    signs = torch.empty(3, len(classes))
    for fold in range(_FOLDS):
        unseen = torch.arange(len(classes)) % _FOLDS == fold
        absolute, relative, lead = _signs(features.take(unseen), *fit(typical & ~unseen))
        signs[:, unseen] = torch.stack([absolute, relative, -lead])
    spreads = signs.quantile(0.9, 1) - signs.quantile(0.5, 1)
    # The relative distance knows only the classes that are large enough to have a centre.
    weights = torch.tensor([1, _RELATIVE_WEIGHT * (classes >= 0).float().mean(), _LOGIT_WEIGHT])
    weights[1:] *= (spreads[0] / spreads[1:]).nan_to_num(0, 0)
    last_absolute, last_relative = fit(typical)
    return Novelty(last_absolute, last_relative.times(float(weights[1])), float(weights[2])), weights @ signs


def quantiles_of(distances: Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in np.quantile(distances.numpy(), np.linspace(0, 1, _QUANTILES))]


def novelty_of(distances: Tensor, quantiles: list[float]) -> Floats:
    """The `novelty` that a server gives for these distances."""
    return np.asarray(np.interp(distances.numpy(), quantiles, np.linspace(0, 1, len(quantiles))))


def _signs(features: Features, absolute: Absolute, relative: Relative) -> tuple[Tensor, Tensor, Tensor]:
    return absolute.distance(features.layers), relative.distance(features.last), _lead(features.logits)


def _lead(logits: Tensor) -> Tensor:
    """The largest logit, above their mean because a softmax leaves that free."""
    return logits.amax(1) - logits.mean(1)


def _typical(leads: Tensor, classes: Tensor) -> Tensor:
    """Leaves out each class's most doubtful images, which would stretch it towards whatever lies between classes."""
    kept = torch.empty(len(classes), dtype=torch.bool)
    for label in classes.unique():
        own = leads[classes == label]
        kept[classes == label] = own >= own.quantile(_DOUBTFUL_SHARE, interpolation="lower")
    return kept
