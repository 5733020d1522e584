"""Rewrites that keep a trained network's function, and make it cheaper or closer to AP2's assumptions."""

from dataclasses import replace

import torch
from torch import Tensor

from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.op import OPS, Elementwise, Pooling, Weighted
from ap2zoo.passes.attention import with_token_rules
from ap2zoo.passes.formulas import fuse_formulas
from ap2zoo.passes.maxout import find_maxouts


def simplify(network: Network) -> Network:
    """Delays dropout, pools before activations, and folds batch norm into the layer before it."""
    network = fuse_formulas(network)
    for rewrite in (_delay_dropout, _pool_before_activation, _norm_before_pool, _fold_norm):
        for name in [node.name for node in network.nodes]:
            second = network.node(name)
            source = second.inputs[0]
            if source != INPUT and len(network.readers(source)) == 1:
                network = rewrite(network, network.node(source), second)
    return with_token_rules(find_maxouts(network.ending_at(network.output.name)))


def _delay_dropout(network: Network, first: Node, second: Node) -> Network:
    """A mask passes unchanged through ReLU, and a channel's mask through pooling. Neither then has to treat
    Bernoulli noise as Gaussian, or shared noise as independent.
    """
    if first.op != "dropout":
        return network
    by_channel = all(size == 1 for size in first.attributes["mask_shape"][1:])
    op = OPS[second.op]
    commutes = (isinstance(op, Elementwise) and op.passes_masks) or (isinstance(op, Pooling) and by_channel)
    return _swap(network, first, second, second.shape) if commutes else network


def _pool_before_activation(network: Network, first: Node, second: Node) -> Network:
    """The rule for a maximum assumes Gaussians, which rectified units are not."""
    op = OPS[first.op]
    rising = isinstance(op, Elementwise) and op.rising(first)
    return _swap(network, first, second, second.shape) if rising and second.op == "max_pool2d" else network


def _norm_before_pool(network: Network, first: Node, second: Node) -> Network:
    if (first.op, second.op) != ("max_pool2d", "batch_norm") or first.inputs[0] == INPUT:
        return network
    foldable = network.node(first.inputs[0]).op == "conv2d" and len(network.readers(first.inputs[0])) == 1
    if not foldable or _scale(network, second).min() < 0:
        return network
    return _swap(network, first, second, network.shape_of(first.inputs[0]))


def _fold_norm(network: Network, first: Node, second: Node) -> Network:
    if second.op != "batch_norm" or not isinstance(OPS[first.op], Weighted):
        return network
    layer = {role: network.weights[key] for role, key in first.weights.items()}
    if layer["weight"].ndim != len(first.shape) + 1:  # over tokens, its channels are not the norm's
        return network
    norm = {role: network.weights[key] for role, key in second.weights.items()}
    scale = _scale(network, second)
    folded = {
        "weight": layer["weight"] * scale.reshape(-1, *[1] * (layer["weight"].ndim - 1)),
        "bias": (layer.get("bias", torch.zeros(())) - norm["running_mean"]) * scale + norm["bias"],
    }
    keys = {role: f"{first.name}.folded_{role}" for role in folded}
    weights = network.weights | {keys[role]: value for role, value in folded.items()}
    return _substitute(replace(network, weights=weights), first, second, [replace(first, weights=keys)])


def _scale(network: Network, norm: Node) -> Tensor:
    spread = network.weights[norm.weights["running_var"]] + norm.attributes["eps"]
    return network.weights[norm.weights["weight"]] / torch.sqrt(spread)


def _swap(network: Network, first: Node, second: Node, shape_between: tuple[int, ...]) -> Network:
    now_first = replace(second, inputs=first.inputs, shape=shape_between)
    now_second = replace(first, inputs=(second.name,), shape=second.shape)
    return _substitute(network, first, second, [now_first, now_second])


def _substitute(network: Network, first: Node, second: Node, replacements: list[Node]) -> Network:
    nodes = []
    for node in network.nodes:
        if node.name == second.name:
            nodes += replacements
        elif node.name != first.name:
            inputs = tuple(replacements[-1].name if name == second.name else name for name in node.inputs)
            nodes.append(replace(node, inputs=inputs))
    return replace(network, nodes=tuple(nodes))
