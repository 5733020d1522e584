"""Finds activations that a model spells out, such as `x * sigmoid(x)`, and makes each one node.

Both sides of such a product carry the same noise, so the rule for independent factors would be wrong.
"""

from dataclasses import replace

from torch import Tensor

from ap2zoo.ir.network import Network, Node
from ap2zoo.ir.op import OPS, Elementwise
from ap2zoo.ir.run import run_plain
from ap2zoo.ops.programs import record


def fuse_formulas(network: Network) -> Network:
    source: dict[str, str] = {}  # the one tensor of which a node is an elementwise function
    steps: dict[str, set[str]] = {}  # the nodes from there to here
    nodes, weights = [], dict(network.weights)
    for node in network.nodes:
        origins = {source.get(name, name) for name in node.inputs}
        if isinstance(OPS[node.op], Elementwise) and len(origins) == 1:
            source[node.name] = origins.pop()
            steps[node.name] = {node.name}.union(*(steps.get(name, ()) for name in node.inputs))
            if len(node.inputs) > 1:
                node = _fused(network, node, source[node.name], steps[node.name], weights)
        nodes.append(node)
    return replace(network, nodes=tuple(nodes), weights=weights).ending_at(network.output.name)


def _fused(network: Network, last: Node, source: str, steps: set[str], weights: dict[str, Tensor]) -> Node:
    if last.op == "multiply":
        for value, gate in (last.inputs, last.inputs[::-1]):
            if gate in steps and (network.node(gate).op, network.node(gate).inputs) == ("sigmoid", (value,)):
                return Node(last.name, "silu", (value,), last.shape)
    constants: dict[str, Tensor] = {}
    plain = record(
        lambda x: [run_plain(network, {source: x}, only=steps)[last.name]], [last.shape], constants
    )
    keys = {role: f"{last.name}.{role}" for role in constants}
    weights.update({keys[role]: constant for role, constant in constants.items()})
    return Node(last.name, "program", (source,), last.shape, {"plain": plain, "moments": None}, keys)
