"""Facts about a network that follow from its graph alone."""

import math
from collections.abc import Collection

import numpy as np

from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.op import OPS, Noise, Weighted, Work

_MOST_WATCHED = 5
_COST_PER_VALUE = 20  # an elementwise step is bound by memory, and takes about as long as 20 multiply-adds


def noise_sources(network: Network) -> list[Node]:
    return [node for node in network.nodes if isinstance(OPS[node.op], Noise)]


def described_noise(network: Network) -> dict[str, str]:
    return {node.name: op.describe(node) for node in network.nodes if isinstance(op := OPS[node.op], Noise)}


def noisy_nodes(network: Network) -> set[str]:
    """The sources of noise and all that depends on them. The rest, the stem, is the same in every sample."""
    noisy: set[str] = set()
    for node in network.nodes:
        if isinstance(OPS[node.op], Noise) or noisy.intersection(node.inputs):
            noisy.add(node.name)
    return noisy


def stem_outputs(network: Network) -> list[str]:
    """The values without noise that noisy nodes read."""
    return read_by(network, noisy_nodes(network))


def read_by(network: Network, names: Collection[str]) -> list[str]:
    """The values that these nodes read from outside themselves."""
    read = (name for node in network.nodes if node.name in names for name in node.inputs)
    return list(dict.fromkeys(name for name in read if name not in names))


def feature_maps(network: Network) -> list[str]:
    """What each convolution or linear layer reads, before any flattening; the last feeds the classifier."""
    names = []
    for node in network.nodes:
        if isinstance(OPS[node.op], Weighted):
            name = node.inputs[0]
            while node.op != "conv2d" and name != INPUT and network.node(name).op == "reshape":
                name = network.node(name).inputs[0]
            names.append(name)
    return list(dict.fromkeys(names))


def watched_maps(network: Network) -> list[str]:
    """A few of those, spread evenly, by whose channel means novelty is judged."""
    names = feature_maps(network)
    names = [name for name in names if name != INPUT] or names or [network.output.name]
    return [names[at] for at in np.unique(np.linspace(len(names) - 1, 0, _MOST_WATCHED).round().astype(int))]


def cost(network: Network, only: Collection[str] | None = None) -> int:
    """Roughly the multiply-adds of one plain pass over one image."""

    def per_value(node: Node) -> int:
        weighted = isinstance(OPS[node.op], Weighted)
        return network.weights[node.weights["weight"]][0].numel() if weighted else _COST_PER_VALUE

    nodes = (node for node in network.nodes if only is None or node.name in only)
    return sum(math.prod(node.shape) * per_value(node) + _work(network, node).multiply_adds for node in nodes)


def _work(network: Network, node: Node) -> Work:
    if work := OPS[node.op].work:
        return work(*map(network.shape_of, node.inputs))
    return Work(0, node.attributes.get("largest_activation", 1))


def largest_activation(network: Network) -> int:
    sizes = (max(_work(network, node).held_values, math.prod(node.shape)) for node in network.nodes)
    return int(max(math.prod(network.input_shape), *sizes))


def largest_sampled_activation(network: Network) -> int:
    """The same among the values that each sample has for itself: the stem's outputs, and all after them."""
    noisy = noisy_nodes(network)
    inner = (_work(network, node).held_values for node in network.nodes if node.name in noisy)
    return int(
        max([1, *inner, *(math.prod(network.shape_of(name)) for name in (*noisy, *stem_outputs(network)))])
    )


def has_opaque_stem(network: Network) -> bool:
    """Such a stem has no moment rule, so it cannot carry input noise, and it cannot be trained."""
    return any(node.op == "opaque" for node in network.nodes)


def has_attention(network: Network) -> bool:
    return any(node.op in ("attention", "dropout_attention") for node in network.nodes)


def suits_input_noise(network: Network) -> bool:
    """Whether to offer it unasked. Calibrating it through a whole transformer takes long."""
    return not has_opaque_stem(network) and not has_attention(network)


def has_steps(network: Network) -> bool:
    return any(OPS[node.op].steps for node in network.nodes)
