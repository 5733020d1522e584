"""The traced graph. Its nodes are stored in bundles, so an op's name and attributes keep their meaning."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

INPUT = "input"


@dataclass(frozen=True)
class Node:
    name: str  # unique; begins with the module's path where there is one
    op: str  # a key of `OPS`
    inputs: tuple[str, ...]
    shape: tuple[int, ...]  # of the output, without the batch axis
    attributes: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # role -> key in `Network.weights`


@dataclass(frozen=True)
class Network:
    """Nodes in running order; the last one gives the logits."""

    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    weights: dict[str, Tensor]
    paper: bool = (
        False  # rules take the printed approximations, and noise that pixels share counts as independent
    )

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.input_shape if name == INPUT else self.node(name).shape

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def readers(self, name: str) -> list[Node]:
        return [node for node in self.nodes if name in node.inputs]

    def ending_at(self, name: str) -> "Network":
        """Without the nodes and weights that this node does not need."""
        needed, nodes = {name}, []
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(node.inputs)
                nodes.append(node)
        used = {key for node in nodes for key in node.weights.values()}
        weights = {key: weight for key, weight in self.weights.items() if key in used}
        return replace(self, nodes=tuple(reversed(nodes)), weights=weights)
