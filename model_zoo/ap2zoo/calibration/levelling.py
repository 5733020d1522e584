"""Amends a transformer layer by layer, so that its means and variances are on average those of samples.

Errors compound over many blocks, and the logits alone say too little about where they arose. Each layer's own
samples say it directly, so this needs few images and no gradients.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from tqdm import tqdm

from ap2zoo.ir.anatomy import largest_activation
from ap2zoo.ir.network import Network
from ap2zoo.ir.op import OPS
from ap2zoo.ir.run import TorchSampler, bind, run_moments, run_plain
from ap2zoo.moments.affine import Correction
from ap2zoo.moments.base import Moments
from ap2zoo.ops.tokens import amended

SAMPLES = 4  # of each image; only averages over the images are needed
_MOST_VALUES = 20_000_000
_LARGEST_FACTOR = 30.0
_TINY = 1e-20


def most_images(network: Network) -> int:
    """All of them pass through a layer at once."""
    return max(_MOST_VALUES // largest_activation(network), 1)


@torch.no_grad()
def levelled(
    network: Network, known: Mapping[str, Moments], only: Collection[str] | None
) -> dict[str, Correction]:
    """The corrections of the nodes that take them this way. `known` feeds the nodes in `only`."""
    nodes = {site: node for site, node in enumerate(network.nodes) if only is None or node.name in only}
    names = [node.name for node in nodes.values() if OPS[node.op].levelled]
    if not names:
        return {}
    sampled = _sampled_averages(network, known, only, names)
    last_read = {name: site for site, node in nodes.items() for name in node.inputs}
    values, corrections = dict(known), dict[str, Correction]()
    for site, node in nodes.items():
        found = run_moments(network, values, only=[node.name])[node.name]
        neutral = OPS[node.op].neutral_correction
        if node.name in sampled and neutral and found.variance is not None:
            start = neutral(bind(network, site), *(values[name] for name in node.inputs))
            corrections[node.name] = _amends(start, found, sampled[node.name])
            found = amended(found, corrections[node.name])
        values = {name: value for name, value in values.items() if last_read.get(name, 0) > site}
        values[node.name] = found
    return corrections


def _sampled_averages(
    network: Network, known: Mapping[str, Moments], only: Collection[str] | None, names: list[str]
) -> dict[str, Moments]:
    """Each unit's mean and variance over the noise, averaged over the images."""
    images = len(next(iter(known.values())).mean)
    sums = {name: torch.zeros(2, *network.shape_of(name)) for name in names}
    for image in tqdm(range(images), "Sampling each layer", leave=False, disable=None):
        drawn = {name: _drawn(moments, image) for name, moments in known.items()}
        values = run_plain(network, drawn, TorchSampler(), only=only)
        for name, total in sums.items():
            mean = values[name].mean(0)
            total[0] += mean
            total[1] += (values[name] - mean).square().sum(0) / (SAMPLES - 1)
    return {name: Moments(*(total / images)) for name, total in sums.items()}


def _drawn(x: Moments, image: int) -> Tensor:
    mean = x.mean[image].expand(SAMPLES, *x.mean.shape[1:])
    return mean if x.variance is None else mean + x.variance[image].sqrt() * torch.randn_like(mean)


def _amends(neutral: Correction, found: Moments, sampled: Moments) -> Correction:
    assert neutral.shift is not None
    shape = neutral.shift.shape

    def average(values: Tensor) -> Tensor:
        return values.sum_to_size(shape) * (shape.numel() / values.numel())

    ratio = (average(sampled.variance_or_zero()) + _TINY) / (average(found.variance_or_zero()) + _TINY)
    shift = average(sampled.mean) - average(found.mean)
    return neutral._replace(scale_out=ratio.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR), shift=shift)
