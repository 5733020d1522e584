"""Finds attention that a model spells out, and gives a transformer's other layers their own rules."""

from dataclasses import replace

from torch import Tensor

from ap2zoo.ir.anatomy import has_attention
from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ops.attention import LOWEST_SCORE
from ap2zoo.ops.tokens import factors_of_squares


def find_attention(network: Network) -> Network:
    """Makes one node of product, constants, softmax, perhaps dropout, and product."""
    weights = dict(network.weights)
    nodes = [(node.op == "product" and _attention(network, node, weights)) or node for node in network.nodes]
    return replace(network, nodes=tuple(nodes), weights=weights).ending_at(network.output.name)


def _attention(network: Network, mixing: Node, weights: dict[str, Tensor]) -> Node | None:
    def before(node: Node) -> Node:
        """The node that feeds this one alone, or else a stand-in that fits no pattern."""
        source = node.inputs[0]
        alone = source != INPUT and len(network.readers(source)) == 1
        return network.node(source) if alone else replace(node, op="")

    node, op, attributes = before(mixing), "attention", {"scale": 1.0}
    if node.op == "dropout" and tuple(node.attributes["mask_shape"]) == node.shape:
        node, op, attributes["rate"] = before(node), "dropout_attention", node.attributes["rate"]
    if node.op != "softmax" or node.attributes["axis"] != len(node.shape):
        return None
    biases = []
    while (node := before(node)).op == "scale" and "factor" not in node.weights:
        if "offset" in node.weights:  # a number added to all scores changes nothing
            biases.append(weights[node.weights["offset"]] * attributes["scale"])
        attributes["scale"] *= node.attributes.get("factor", 1.0)
    if node.op != "product":
        return None
    keys = {"bias": f"{mixing.name}/bias"} if biases else {}
    if biases:
        weights[keys["bias"]] = sum(biases[1:], biases[0]).clamp_min(LOWEST_SCORE)
    return Node(mixing.name, op, (*node.inputs, mixing.inputs[1]), mixing.shape, attributes, keys)


def with_token_rules(network: Network) -> Network:
    """For trained weights: the factors of their squares are stored, so that serving never forms the squares."""
    if not has_attention(network):
        return network
    nodes, weights = [], dict(network.weights)
    for node in network.nodes:
        if len(node.shape) == 2 and node.op == "linear":
            factors = factors_of_squares(weights[node.weights["weight"]])
            keys = {role: f"{node.name}/{role}" for role in factors}
            weights |= {keys[role]: factor for role, factor in factors.items()}
            node = replace(node, op="token_linear", weights=node.weights | keys)
        elif len(node.shape) == 2 and node.op == "layer_norm" and weights[node.weights["weight"]].ndim == 1:
            node = replace(node, op="token_norm")
        elif len(node.shape) == 2 and node.op == "add":
            node = replace(node, op="token_sum")
        nodes.append(node)
    return replace(network, nodes=tuple(nodes), weights=weights)
