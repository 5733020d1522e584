"""Analytic normalisation (section 5.2 and appendix B.5): batch norm's effect, from the weights alone.

The data's mean and variance go through the network once, as one pixel. Each convolution and linear layer is
then scaled so that its output has the mean `bias` and the standard deviation `gain`. That is only another way
to write its weights, so nothing of it is left in a bundle.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.op import OPS, Weighted
from ap2zoo.ir.run import bind
from ap2zoo.moments.base import Moments
from ap2zoo.moments.pooling import max_of

_EPS = 1e-8


def with_gains(network: Network) -> Network:
    """Gives each weighted layer a gain of 1 and a bias of 0. Only `normalised` can run the result."""
    nodes, weights = [], dict(network.weights)
    for node in network.nodes:
        if isinstance(OPS[node.op], Weighted):
            keys = {"bias": f"{node.name}.bias", "gain": f"{node.name}.gain", **node.weights}
            weights |= {keys["gain"]: torch.ones(node.shape[0]), keys["bias"]: torch.zeros(node.shape[0])}
            node = replace(node, weights=keys)
        nodes.append(node)
    return replace(network, nodes=tuple(nodes), weights=weights)


def normalised(network: Network) -> Network:
    """The ordinary network that the gains stand for, given standardised inputs. Gradients flow through it."""
    if not any("gain" in node.weights for node in network.nodes):
        return network
    nodes, weights = [], dict(network.weights)
    standard = next(iter(weights.values())).new_ones(1, network.input_shape[0])
    pixels = {INPUT: Moments(standard * 0, standard)}  # each is (1, channels)
    for site, node in enumerate(network.nodes):
        inputs = [pixels[name] for name in node.inputs]
        if isinstance(OPS[node.op], Weighted):
            keys = dict(node.weights)
            weight, bias, gain = weights[keys["weight"]], weights[keys["bias"]], weights.pop(keys.pop("gain"))
            centre, spread = _output_statistics(inputs[0], weight)
            scale = gain * (spread + _EPS).rsqrt()
            weights[keys["weight"]] = weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
            weights[keys["bias"]] = bias - centre * scale
            node, pixels[node.name] = replace(node, weights=keys), Moments(bias[None], gain.square()[None])
        else:
            pixels[node.name] = _one_pixel(network, site, node, inputs)
        nodes.append(node)
    return replace(network, nodes=tuple(nodes), weights=weights)


def _output_statistics(x: Moments, weight: Tensor) -> tuple[Tensor, Tensor]:
    """(6), where all the taps of a kernel, or pixels of a flattened image, have their channel's moments."""
    taps = weight.reshape(len(weight), x.mean.shape[1], -1)
    return (taps.sum(2) * x.mean).sum(1), (taps.square().sum(2) * x.variance_or_zero()).sum(1)


def _one_pixel(network: Network, site: int, node: Node, inputs: list[Moments]) -> Moments:
    """Pixels count as independent, as in the paper."""
    if node.op == "reshape":
        return inputs[0]
    if node.op == "max_pool2d":
        return max_of(inputs * math.prod(node.attributes["kernel_size"]))
    if node.op == "avg_pool2d":
        x = inputs[0]
        return Moments(x.mean, x.variance_or_zero() / math.prod(node.attributes["kernel_size"]))
    return OPS[node.op].moments(bind(network, site), *inputs)
