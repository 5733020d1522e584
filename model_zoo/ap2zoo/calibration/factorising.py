"""Chooses the convolutions whose variance may take the cheap, factorised path."""

from collections.abc import Mapping

import torch

from ap2zoo.graph.network import Network
from ap2zoo.graph.run import Tuning, bind
from ap2zoo.moments.base import Moments
from ap2zoo.rules import RULES

_MAX_STD_ERROR = 0.08
_LEAST_CHANNELS = 8  # with fewer, two convolutions cost no less than one


@torch.no_grad()
def factorisable(network: Network, values: Mapping[str, Moments]) -> list[str]:
    """Those whose standard deviations move little, given `values` from an exact pass over some images."""
    chosen = []
    for site, node in enumerate(network.nodes):
        if node.op != "conv2d" or node.attributes["groups"] > 1 or node.name not in values:
            continue
        outputs, inputs, *kernel = network.weights[node.weights["weight"]].shape
        exact = values[node.name].variance
        if exact is None or max(kernel) == 1 or min(inputs, outputs) < _LEAST_CHANNELS:
            continue
        layer = bind(network, site, Tuning(factorised=[node.name]))
        cheap = RULES[node.op].moments(layer, values[node.inputs[0]]).variance_or_zero()
        if (cheap.sqrt() - exact.sqrt()).abs().sum() <= _MAX_STD_ERROR * exact.sqrt().sum():
            chosen.append(node.name)
    return chosen
