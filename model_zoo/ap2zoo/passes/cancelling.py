"""Finds sums whose terms cancel, as in a straight-through estimator: `soft + (hard - soft).detach()`.

The rule for a sum would count the noise of `soft` twice, where there is none.
"""

from collections import defaultdict
from dataclasses import replace

from ap2zoo.ir.network import Network, Node


def without_cancelled_terms(network: Network) -> Network:
    sums: dict[
        str, dict[str, float]
    ] = {}  # each sum or multiple, as factors on the values that it is made of
    nodes = []
    for node in network.nodes:
        if node.op == "add" or (node.op == "scale" and node.attributes.get("offset") == 0):
            terms: dict[str, float] = defaultdict(float)
            sums[node.name] = terms
            for name in node.inputs:
                for term, factor in sums.get(name, {name: 1.0}).items():
                    terms[term] += factor * node.attributes.get("factor", 1.0)
            left = [term for term, factor in terms.items() if factor]
            if len(terms) > len(left) == 1 and network.shape_of(left[0]) == node.shape:
                attributes = {"factor": terms[left[0]], "offset": 0.0}
                node = Node(node.name, "scale", (left[0],), node.shape, attributes)
        nodes.append(node)
    return replace(network, nodes=tuple(nodes)).ending_at(network.output.name)
