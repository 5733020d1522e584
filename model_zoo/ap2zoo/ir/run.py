"""The three ways to run a network. Each returns every node's value by name."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ap2zoo.ir.network import Network
from ap2zoo.ir.op import OPS, Layer, Noise, RandomSource
from ap2zoo.moments.affine import UNCORRECTED, Correction
from ap2zoo.moments.base import Moments


@dataclass(frozen=True)
class Tuning:
    """How calibration amends an AP2 pass, node by node."""

    corrections: Mapping[str, Correction] = field(default_factory=dict)
    factorised: Collection[str] = ()


UNTUNED = Tuning()


class TorchSampler:
    """Draws from torch's global generator."""

    def dropout(self, x: Tensor, rate: float, mask_shape: Sequence[int], site: int) -> Tensor:
        whole = tuple(mask_shape) == x.shape[1:]
        draws = torch.rand_like(x) if whole else torch.rand(len(x), *mask_shape).to(x)
        return x * draws.ge_(rate).div_(1 - rate)

    def normal(self, like: Tensor, site: int, shape: Sequence[int] | None = None) -> Tensor:
        return torch.randn(len(like), *(shape or like.shape[1:]), dtype=like.dtype, device=like.device)


def bind(network: Network, site: int, tuning: Tuning = UNTUNED, training: bool = False) -> Layer:
    node = network.nodes[site]
    weights = {role: network.weights[key] for role, key in node.weights.items()}
    correction = tuning.corrections.get(node.name, UNCORRECTED)
    factorised = node.name in tuning.factorised
    return Layer(node.attributes, weights, node.shape, site, correction, factorised, training, network.paper)


def run_plain(
    network: Network,
    known: Mapping[str, Tensor],
    sampler: RandomSource | None = None,
    *,
    only: Collection[str] | None = None,
    training: bool = False,
) -> dict[str, Tensor]:
    """AP1, or one sample if there is a sampler. `known` holds the input, or whatever feeds `only`."""
    values = dict(known)
    for site, node in enumerate(network.nodes):
        if only is not None and node.name not in only:
            continue
        op, layer = OPS[node.op], bind(network, site, training=training)
        inputs = [values[name] for name in node.inputs]
        if sampler and isinstance(op, Noise):
            values[node.name] = op.sample(layer, sampler, *inputs)
        else:
            values[node.name] = op.plain(layer, *inputs)
    return values


def run_moments(
    network: Network,
    known: Mapping[str, Moments],
    tuning: Tuning = UNTUNED,
    *,
    only: Collection[str] | None = None,
    training: bool = False,
) -> dict[str, Moments]:
    """AP2."""
    values = dict(known)
    for site, node in enumerate(network.nodes):
        if only is not None and node.name not in only:
            continue
        op, layer = OPS[node.op], bind(network, site, tuning, training)
        inputs = [values[name] for name in node.inputs]
        if isinstance(op, Noise) or any(moments.variance is not None for moments in inputs):
            result = op.moments(layer, *inputs)
            values[node.name] = result._replace(coherence=0.0) if layer.paper else result
        else:
            values[node.name] = Moments(op.plain(layer, *[moments.mean for moments in inputs]))
    return values
