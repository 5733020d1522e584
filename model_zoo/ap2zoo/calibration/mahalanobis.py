"""Two squared distances to the nearest class, where classes are Gaussians that share one covariance."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.moments.base import fused

_MAX_RANK = 128
_LOG_FLOOR = 0.02  # of a typical activation
_RIDGE = 0.1  # of the mean variance within classes
_TINY = 1e-12


class Absolute(NamedTuple):
    """On logarithms. The precision matrix is I − PᵀP: a few directions of large variance count less."""

    offset: Tensor  # (features,); keeps the logarithm's argument positive
    floor: Tensor  # ()
    centre: Tensor  # (features,)
    scale: Tensor  # (features,)
    projection: Tensor  # P, (rank, features)
    class_weight: Tensor  # (classes, features); with `class_bias`, the terms that depend on the class
    class_bias: Tensor  # (classes,)

    def distance(self, features: Tensor) -> Tensor:
        nearest: Tensor = _nearest_class(features, *self)
        return nearest


class Relative(NamedTuple):
    """On unit vectors, and less the distance from one Gaussian of all classes.

    The two cancel in every direction but those in which the classes' centres differ, so only those are computed.
    """

    projection: Tensor  # (rank, features)
    shift: Tensor  # (rank,)
    class_weight: Tensor  # (classes, rank)
    class_bias: Tensor  # (classes,)

    def distance(self, features: Tensor) -> Tensor:
        z = F.linear(_unit(features), self.projection, self.shift)
        return z.square().sum(1) + F.linear(z, self.class_weight, self.class_bias).amin(1)

    def times(self, weight: float) -> "Relative":
        root = weight**0.5
        return Relative(
            self.projection * root, self.shift * root, self.class_weight * root, self.class_bias * weight
        )


@fused("NearestClass")
def _nearest_class(features: Tensor, *tensors: Tensor) -> Tensor:
    fit = Absolute(*tensors)
    x = (_logarithms(features, fit.offset, fit.floor) - fit.centre) * fit.scale
    nearest = F.linear(x, fit.class_weight, fit.class_bias).amin(1)
    return x.square().sum(1) - F.linear(x, fit.projection).square().sum(1) + nearest


def _logarithms(features: Tensor, offset: Tensor, floor: Tensor) -> Tensor:
    """Rectified activations are skewed; their logarithms are closer to the Gaussians that are fitted."""
    return torch.maximum(features + offset, floor).log()


def _unit(features: Tensor) -> Tensor:
    return features / (features.square().sum(1, keepdim=True) + _TINY).sqrt()


def _about_centres(features: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each class's centre and share of the images, and each image's offset from its centre."""
    _, index, counts = classes.unique(return_inverse=True, return_counts=True)
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, index, features)
    centres = sums / counts[:, None]
    return centres, counts / len(features), centres[index].neg_().add_(features)


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values and right vectors. Of many rows, the left ones would be as large as `rows` itself."""
    if len(rows) <= rows.shape[1]:
        _, singular, directions = torch.linalg.svd(rows, full_matrices=False)
        return singular, directions
    squares, columns = torch.linalg.eigh(rows.T @ rows)
    return squares.flip(0).clamp_min(0).sqrt(), columns.flip(1).T.contiguous()


def fit_absolute(features: Tensor, classes: Tensor) -> Absolute:
    floor = _LOG_FLOOR * features.abs().mean() + _TINY
    # A feature that can be negative is moved far from zero, where the logarithm is nearly straight.
    offset = floor - 3 * features.amin(0).clamp_max(0)
    features = _logarithms(features, offset, floor).double()
    (images, dimensions), centre = features.shape, features.mean(0)
    centres, _, features = _about_centres(features, classes)
    std = features.std(0)
    scale = 1 / (std + 0.1 * std.mean() + 1e-9)
    singular, directions = principal_axes(features.mul_(scale))
    variances = singular.square() / images
    rank = max(min(_MAX_RANK, dimensions // 2, images // 8), 1)
    rest = variances[rank:].sum() / max(dimensions - rank, 1) + 1e-6
    projection = directions[:rank] * (1 - rest / variances[:rank]).clamp_min(0).sqrt()[:, None]
    scale = scale / rest.sqrt()
    standardised = (centres - centre) * scale
    precise = standardised - standardised @ projection.T @ projection
    parts = offset, floor, centre, scale, projection, -2 * precise, (standardised * precise).sum(1)
    return Absolute(*(part.float() for part in parts))


def fit_relative(features: Tensor, classes: Tensor) -> Relative:
    """In axes where a class has variance 1 and the centres λ: Σ y² λ / (1 + λ) + min(|m|² − 2 m·y)."""
    features = _unit(features).double()
    centres, shares, residuals = _about_centres(features, classes)
    within, middle = residuals.T @ residuals / len(features), features.mean(0)
    within.diagonal().add_(_RIDGE * within.diagonal().mean() + _TINY)
    root = torch.linalg.cholesky(within)
    white = torch.linalg.solve_triangular(root, (centres - middle).T, upper=False).T
    singular, directions = principal_axes(white * shares.sqrt()[:, None])
    rank = max(min(_MAX_RANK, len(centres) - 1), 1)
    between, directions = singular[:rank].square() + _TINY, directions[:rank]
    gain, means = (between / (1 + between)).sqrt(), white @ directions.T
    projection = torch.linalg.solve_triangular(root, directions * gain[:, None], upper=False, left=False)
    parts = projection, -projection @ middle, -2 * means / gain, means.square().sum(1)
    return Relative(*(part.float() for part in parts))
