"""Rewrites that leave a network ending in the logits that its task expects."""

import math
from dataclasses import replace

import torch

from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.op import OPS, Weighted

_TWO_LOGITS = "(two logits)"


def ends_in_sigmoid(network: Network) -> bool:
    return _before_reshapes(network).op == "sigmoid"


def without_final_sigmoid(network: Network) -> Network:
    """The bundle applies its own, to the logits' whole distribution."""
    if not ends_in_sigmoid(network):
        return network
    return _flattened_at(network, _before_reshapes(network).inputs[0])


def with_two_logits(network: Network) -> Network:
    """One logit z becomes (0, z), whose softmax is (1 − sigmoid z, sigmoid z).

    The first must be constant: AP2 would take −z/2 and z/2 for independent, and lose half of the variance.
    """
    last = _before_reshapes(network)
    if not isinstance(OPS[last.op], Weighted):
        padding = {"pad": [1, 0], "mode": "constant", "value": 0.0}
        return _followed_by(network, Node(_TWO_LOGITS, "pad", (network.output.name,), (2,), padding))
    own = {role: network.weights[key] for role, key in last.weights.items()}
    keys = {role: f"{last.name}.paired_{role}" for role in own}
    paired = {keys[role]: torch.cat([torch.zeros_like(row), row]) for role, row in own.items()}
    shape = (*last.shape[:-1], 2) if own["weight"].ndim == 2 else (2, *last.shape[1:])
    nodes = tuple(
        replace(node, shape=shape, weights=keys) if node is last else node for node in network.nodes
    )
    return _flattened_at(replace(network, nodes=nodes, weights=network.weights | paired), last.name)


def _before_reshapes(network: Network) -> Node:
    node = network.output
    while node.op == "reshape" and node.inputs[0] != INPUT:
        node = network.node(node.inputs[0])
    return node


def _flattened_at(network: Network, name: str) -> Network:
    shape, shorter = network.shape_of(name), network.ending_at(name)
    if len(shape) == 1:
        return shorter
    return _followed_by(shorter, Node(network.output.name, "reshape", (name,), (math.prod(shape),)))


def _followed_by(network: Network, node: Node) -> Network:
    return replace(network, nodes=(*network.nodes, node))
