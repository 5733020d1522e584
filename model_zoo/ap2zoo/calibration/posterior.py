"""Noise for a network that has none: a Kronecker-factored Laplace approximation over its last layer.

With features φ (a 1 appended), mean(φφᵀ) = U diag(a) Uᵀ, and the summed curvature of the NLL in the logits is
V diag(b) Vᵀ. The weights' precision along Uᵢ ⊗ Vⱼ is then m·aᵢbⱼ + λ. The marginal likelihood gives the prior's
precision λ. The model has seen more images than these, so they count m times: the least that leaves its
probabilities, and their likelihood, nearly as they were.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ap2zoo.calibration.batches import in_batches
from ap2zoo.calibration.mahalanobis import principal_axes
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.data.images import Pixels
from ap2zoo.ir.anatomy import feature_maps
from ap2zoo.ir.network import Network, Node
from ap2zoo.likelihood import Likelihood
from ap2zoo.ops.posterior import POSTERIOR, as_rows, squares
from ap2zoo.passes.noise import last_layer

log = logging.getLogger(__name__)

_NAME = "(posterior)"
_MOST_IMAGES = 4096
# With more directions than this, the fitted images would get smaller variances than new ones.
_IMAGES_A_DIRECTION, _MOST_DIRECTIONS = 8, 256
# In nats, from the plain probabilities. A miscalibrated model can lose five times the divergence in NLL.
_ALLOWED_DIVERGENCE, _ALLOWED_NLL = 0.001, 0.004
_TRIED_IMAGES, _TRIED_SAMPLES = 128, 128
_JUDGED_IMAGES = 1024  # labels are noisier than probabilities
_COUNTS = [2.0**power for power in range(32)]


class _Cost(NamedTuple):
    nats: float
    temperature: float  # of the samples, at which it is least


class Curvature(NamedTuple):
    """In float64. The last of `a` stands for all the `left_over` directions, which U does not hold."""

    u: Tensor  # (rank, features + 1)
    a: Tensor  # (rank + 1,)
    left_over: int
    v: Tensor  # (classes, classes), with zeros for a direction that the probabilities ignore
    b: Tensor  # (classes,)

    def prior_precision(self, squared_weights: float, count: float) -> float:
        """MacKay's fixed point: the number of well-determined weights, over their squared length."""
        known = count * torch.outer(self.b, self.a)
        repeats = torch.tensor([1] * len(self.u) + [self.left_over])
        precision = known.numel() / squared_weights
        for _ in range(50):
            precision = float((known / (known + precision) * repeats).sum()) / squared_weights
        return precision

    def weights(self, precision: float, count: float = 1.0) -> dict[str, Tensor]:
        variances = 1 / (count * torch.outer(self.b, self.a) + precision)
        variances[:, -1] *= bool(self.left_over)
        found = {
            "directions": self.u[:, :-1],
            "offsets": self.u[:, -1],
            "variances": variances,
            "mixing": self.v,
        }
        return {role: value.float().contiguous() for role, value in found.items()}


def curvature(features: Tensor, logits: Tensor, likelihood: Likelihood) -> Curvature:
    images, classes = logits.shape
    phi = torch.cat([features, torch.ones(images, 1)], 1).double()
    singular, u = principal_axes(phi)
    rank = min(phi.shape[1], images // _IMAGES_A_DIRECTION, _MOST_DIRECTIONS)
    a, left_over = singular.square() / images, phi.shape[1] - rank
    a = torch.cat([a[:rank], a[rank:].sum(0, keepdim=True) / max(left_over, 1)])
    # With few images for each class, most of what is known is that the classes are alike.
    seen, even = (likelihood.curvature(values.double()) for values in (logits, torch.zeros(1, classes)))
    share, size = classes / (classes + images), seen.trace().clamp_min(1e-6)
    b, v = torch.linalg.eigh((1 - share) * seen + share * even * size / even.trace())
    matters = (v * (even @ v)).sum(0) > 1e-6 * even.trace() / classes
    return Curvature(u[:rank], a, left_over, v * matters, b * matters)


def without_posterior(network: Network) -> Network:
    return network.ending_at(network.output.inputs[0]) if network.output.op == POSTERIOR else network


def with_posterior(network: Network) -> Network:
    """`network` has no noise. The new node has no weights until `fit_posterior`."""
    layer = last_layer(network)
    pools = len(network.shape_of(layer.inputs[0])) > 1
    source = layer.inputs[0] if pools else feature_maps(network)[-1]
    node = Node(_NAME, POSTERIOR, (network.output.name, source), network.output.shape, {"pools": pools})
    return replace(network, nodes=(*network.nodes, node))


@torch.no_grad()
def fit_posterior(
    network: Network,
    stem_values: Callable[[slice], Mapping[str, Tensor]],
    data: Pixels,
    likelihood: Likelihood,
    seed: int,
) -> Network:
    """`stem_values` are of some rows of `data`. Labels, if there are any, only limit how wide the posterior may be."""
    layer, node, data = last_layer(without_posterior(network)), network.output, data.take(slice(_MOST_IMAGES))

    def read(rows: slice) -> dict[str, Tensor]:
        logits, maps = itemgetter(*node.inputs)(stem_values(rows))
        return {"features": as_rows(maps, node.attributes["pools"]), "logits": logits}

    features, logits = in_batches(read, len(data), "Running the images").values()
    squared_weights = (
        sum(float(network.weights[key].square().sum()) for key in layer.weights.values()) + 1e-12
    )
    labels = None if data.labels is None else torch.from_numpy(data.labels)
    weights = widest_harmless(features, logits, labels, squared_weights, likelihood, seed)
    log.info("Fitted a posterior over the weights of %s to %d images", layer.name, len(data))
    keys = {role: f"{_NAME}/{role}" for role in weights}
    stored = network.weights | {keys[role]: value for role, value in weights.items()}
    return replace(network, nodes=(*network.nodes[:-1], replace(node, weights=keys)), weights=stored)


def widest_harmless(
    features: Tensor,
    logits: Tensor,
    labels: Tensor | None,
    squared_weights: float,
    likelihood: Likelihood,
    seed: int,
) -> dict[str, Tensor]:
    """The posterior's weights, at the least count whose cost is allowed.

    The divergence is the cost in NLL only if the model is calibrated. Noise also favours the classes that it knows
    least of, and where those are rare in truth, only labels show the harm.
    """
    found = curvature(features, logits, likelihood)
    temperature = None if labels is None else fit_temperature([(logits[..., None], labels)], likelihood)

    def weights_at(count: float) -> dict[str, Tensor]:
        return found.weights(found.prior_precision(squared_weights, count), count)

    def divergence_at(count: float) -> _Cost:
        samples = _sampled(weights_at(count), features[:_TRIED_IMAGES], logits[:_TRIED_IMAGES], seed)
        return _least_divergence(samples, logits[:_TRIED_IMAGES], temperature, likelihood)

    def added_nll(count: float) -> float:
        if labels is None or temperature is None:
            return 0.0
        weights, lower, added = weights_at(count), divergence_at(count).temperature, []
        for rows in torch.arange(len(labels))[:_JUDGED_IMAGES].split(_TRIED_IMAGES):
            samples = _sampled(weights, features[rows], logits[rows], seed) / lower
            plain = (logits[rows, :, None] / temperature).expand_as(samples)
            added.append(
                likelihood.sampled_nll(samples, labels[rows]) - likelihood.sampled_nll(plain, labels[rows])
            )
        return float(torch.cat(added).mean())

    first = bisect_left(
        _COUNTS, True, hi=len(_COUNTS) - 1, key=lambda count: divergence_at(count).nats <= _ALLOWED_DIVERGENCE
    )
    return weights_at(next((c for c in _COUNTS[first:] if added_nll(c) <= _ALLOWED_NLL), _COUNTS[-1]))


def _sampled(weights: dict[str, Tensor], features: Tensor, logits: Tensor, seed: int) -> Tensor:
    """Logits as (images, classes, samples), in opposite pairs and from the same draws at every call."""
    spread = (F.linear(squares(weights, features), weights["variances"])).sqrt()
    draws = torch.randn(logits.shape[1], _TRIED_SAMPLES // 2, generator=torch.Generator().manual_seed(seed))
    deviations = weights["mixing"] @ (spread[..., None] * draws)
    return logits[..., None] + torch.cat([deviations, -deviations], 2)


def _least_divergence(
    samples: Tensor, logits: Tensor, temperature: float | None, likelihood: Likelihood
) -> _Cost:
    """Noise flattens the probabilities, and where a temperature will be fitted, a lower one makes up for that."""
    plain = likelihood.probabilities(logits / (temperature or 1))
    least = _Cost(math.inf, temperature or 1)
    for step in range(16 if temperature else 1):
        tried = (temperature or 1) * 2 ** (-step / 16)
        cost = float(likelihood.divergence(plain, likelihood.probabilities(samples / tried).mean(2)).mean())
        if not cost < least.nats:
            break
        least = _Cost(cost, tried)
    return least
