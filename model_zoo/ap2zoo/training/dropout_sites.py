"""Where dropout goes in the trained layers of a backbone, which already has some before its classifier."""

from collections.abc import Collection
from dataclasses import replace

from ap2zoo.ir.anatomy import read_by
from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.op import OPS, Elementwise


def inner_activations(network: Network, trained: Collection[str]) -> list[str]:
    """Those that a convolution alone reads, which leaves the shortcuts clean."""
    names = []
    for node in network.nodes:
        if node.op == "conv2d" and node.attributes["groups"] == 1 and node.inputs[0] in trained:
            source = network.node(node.inputs[0])
            ends_layer = isinstance(op := OPS[source.op], Elementwise) and op.ends_layer
            if ends_layer and source.shape[1:] != (1, 1) and len(network.readers(source.name)) == 1:
                names.append(source.name)
    return names


def stage_inputs(network: Network, trained: Collection[str]) -> list[str]:
    """The feature maps that the frozen layers hand over."""
    return [name for name in read_by(network, trained) if name != INPUT and len(network.shape_of(name)) == 3]


def branch_ends(network: Network, blocks: Collection[str]) -> list[str]:
    """What a transformer's attention and MLP add to the stream of tokens."""
    ends = []
    for node in network.nodes:
        if node.name in blocks and node.op == "add" and len(node.shape) == 2:
            own = [name for name in node.inputs if name != INPUT and len(network.readers(name)) == 1]
            ends += own if len(own) == 1 else []
    return ends


def with_dropout(network: Network, names: Collection[str], rate: float, *, channels: bool = False) -> Network:
    """After each of the named nodes."""
    nodes, renamed = [], {name: f"{name}/dropout" for name in names}
    for node in network.nodes:
        nodes.append(replace(node, inputs=tuple(renamed.get(name, name) for name in node.inputs)))
        if node.name in renamed:
            mask_shape = [node.shape[0], 1, 1] if channels else list(node.shape)
            attributes = {"rate": rate, "mask_shape": mask_shape}
            nodes.append(Node(renamed[node.name], "dropout", (node.name,), node.shape, attributes))
    return replace(network, nodes=tuple(nodes))
