"""Finds maxima over linear maps of one input, however they are spelt, and makes each a `maxout` node.

The pieces share their input's noise, so the rule for independent units would be wrong.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS, Moving, Weighted
from ap2zoo.ir.run import bind

_MOST_PIECES = 8  # every pair of them costs a variance pass


class _Piece(NamedTuple):
    layer: Node
    units: Tensor  # for each unit here, its number in the layer's output


def find_maxouts(network: Network) -> Network:
    found: dict[str, list[_Piece]] = {}  # for the nodes that only move or maximise such layers' outputs
    nodes = []
    for site, node in enumerate(network.nodes):
        pieces = _pieces(network, site, [found.get(name, []) for name in node.inputs])
        if len(pieces) <= _MOST_PIECES:
            found[node.name] = pieces
            if len(pieces) > 1 and not isinstance(OPS[node.op], Moving):
                node = _maxout(network, node, pieces) or node
        nodes.append(node)
    return replace(network, nodes=tuple(nodes)).ending_at(network.output.name)


def _pieces(network: Network, site: int, inputs: list[list[_Piece]]) -> list[_Piece]:
    node = network.nodes[site]
    op = OPS[node.op]
    if isinstance(op, Weighted) and (node.attributes.get("groups") == 1 or len(node.shape) == 1):
        return [_Piece(node, torch.arange(math.prod(node.shape)).reshape(1, *node.shape))]
    if not all(inputs):
        return []
    if isinstance(op, Moving):
        return [_Piece(layer, op.plain(bind(network, site), units)) for layer, units in inputs[0]]
    if node.op == "maximum":
        return inputs[0] + inputs[1]
    if node.op == "max_pool2d":  # `amax` is traced as pooling over a whole height
        whole_height = (node.attributes["kernel_size"], node.attributes["stride"][1], node.shape[1])
        if whole_height == ([inputs[0][0].units.shape[2], 1], 1, 1) and not any(node.attributes["padding"]):
            return [_Piece(layer, row) for layer, units in inputs[0] for row in units.split(1, 2)]
    return []


def _maxout(network: Network, node: Node, pieces: list[_Piece]) -> Node | None:
    """None unless the pieces are whole channels, computed from the same patches of the same input."""

    def reads(layer: Node) -> object:
        return layer.inputs, layer.attributes, network.weights[layer.weights["weight"]].shape[1:]

    first = pieces[0].layer
    pixels = math.prod(first.shape[1:])
    channels = []
    for layer, units in pieces:
        chosen = units.flatten()[::pixels] // pixels
        whole = (chosen[:, None] * pixels + torch.arange(pixels)).flatten()
        if reads(layer) != reads(first) or not units.flatten().equal(whole):
            return None
        channels.append(chosen.tolist())
    inputs = (*first.inputs, *(layer.name for layer, _ in pieces))
    weights = {f"weight{number}": layer.weights["weight"] for number, (layer, _) in enumerate(pieces)}
    attributes = {"channels": channels, "geometry": first.attributes}
    return Node(node.name, "maxout", inputs, node.shape, attributes, weights)
