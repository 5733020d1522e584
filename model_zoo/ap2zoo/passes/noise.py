"""The kinds of noise that a network can be served with, and dropout for its last layer alone."""

from dataclasses import replace
from typing import Literal

from ap2zoo.errors import ModelError
from ap2zoo.ir.anatomy import noise_sources
from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS, Weighted
from ap2zoo.ops.posterior import POSTERIOR

NoiseChoice = Literal["auto", "dropout", "posterior", "head"]

INSERTED_RATE = 0.1
_HEAD_DROPOUT = "(head dropout)"


def noise_kind(network: Network) -> Literal["dropout", "posterior", "head", "input"]:
    names = [node.name for node in noise_sources(network)]
    if network.output.op == POSTERIOR:
        return "posterior"
    return "head" if names == [_HEAD_DROPOUT] else "dropout" if names else "input"


def last_layer(network: Network) -> Node:
    layers = [node for node in network.nodes if isinstance(OPS[node.op], Weighted)]
    if not layers:
        raise ModelError("The model has no dropout, and no linear layer or convolution to put noise on.")
    return layers[-1]


def with_head_dropout(network: Network, rate: float) -> Network:
    layer = last_layer(network)
    shape, place = network.shape_of(layer.inputs[0]), network.nodes.index(layer)
    dropout = Node(_HEAD_DROPOUT, "dropout", layer.inputs, shape, {"rate": rate, "mask_shape": list(shape)})
    head = (dropout, replace(layer, inputs=(dropout.name,)))
    return replace(network, nodes=(*network.nodes[:place], *head, *network.nodes[place + 1 :]))
