"""Keeping onnxruntime's blocked layout, NCHWc, through the custom ops.

onnxruntime runs convolutions on tensors stored as [N, C / block, H, W, block], and converts to and from
the plain layout around every op it does not know. This takes the graph as onnxruntime optimised it, moves
such ops onto the blocked tensors, and drops the conversions that are then idle.
"""

from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from ap2serve.bundle.op_definitions import Layout, custom_op

NCHWC = "com.microsoft.nchwc"

# Of ONNX's own ops. Ours declare their layout where they are defined.
_ELEMENTWISE = {("", op) for op in ("Add", "Mul", "Relu", "LeakyRelu")}
_POOLS = {("", op) for op in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")}


@dataclass(frozen=True)
class _Blocked:
    name: str
    channels: int  # without the padding that fills the last block


def keep_blocked(model: ModelProto, block: int) -> None:
    """Rewrite, in place, a model that onnxruntime has optimised for a CPU with this block size."""
    graph = model.graph
    rewriter = _Rewriter(graph, block)
    for node in graph.node:
        rewriter.add(node)
    nodes = _taps_first(_needed(rewriter.nodes, {output.name for output in graph.output}))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.value_info.extend(rewriter.values)  # onnxruntime works in place only where it knows the shapes


class _Rewriter:
    def __init__(self, graph: GraphProto, block: int) -> None:
        self.nodes: list[NodeProto] = []
        self.values: list[ValueInfoProto] = []  # of the moved nodes' outputs
        self._block = block
        self._plain_values = {value.name: value for value in graph.value_info}
        self._twins: dict[str, _Blocked] = {}  # by the name of the plain tensor
        self._aliases: dict[str, str] = {}
        self._constants = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._shapes = {name: shape[1:] for name, shape in shapes_in(graph).items()}  # of one image

    def add(self, original: NodeProto) -> None:
        node = NodeProto()
        node.CopyFrom(original)
        node.input[:] = [self._aliases.get(name, name) for name in node.input]
        kind, given = (node.domain, node.op_type), settings_of(node)
        if kind == (NCHWC, "ReorderOutput") and not given.get("channels_last"):
            self._twins[node.output[0]] = _Blocked(node.input[0], given["channels"])
        elif kind == (NCHWC, "ReorderInput") and not given.get("channels_last"):
            if twin := self._twins.get(node.input[0]):
                self._aliases[node.output[0]] = twin.name
                return
        elif self._move(node):
            return
        self.nodes.append(node)

    def _move(self, node: NodeProto) -> bool:
        """Put the node on blocked tensors, if that gives the same result."""
        kind, axis = (node.domain, node.op_type), settings_of(node).get("axis", 0)
        images = self._image_inputs(node)
        if kind == ("", "Gather") and axis == 0:
            self._convert_early(node)
        if not images or any(name not in self._twins for name in images):
            return False
        twins = [self._twins[name] for name in images]
        channels = twins[0].channels
        if op := custom_op(node):
            if op.layout is Layout.PLAIN:
                return False
            if op.layout is Layout.GIVEN_BLOCK:
                node.attribute.append(helper.make_attribute("block", self._block))
        elif kind in _POOLS and len(node.output) == 1:
            node.domain = NCHWC
        elif kind == ("", "Concat") and axis == 1:
            if any(twin.channels % self._block for twin in twins):
                return False
            channels = sum(twin.channels for twin in twins)
        elif kind == ("", "Gather") and axis == 0:
            if len(self._shapes.get(node.output[0], ())) != 3:
                return False
        elif kind not in _ELEMENTWISE or not self._same_shape(images):
            return False

        node.input[:] = [self._twins[name].name if name in images else name for name in node.input]
        self.nodes.append(node)
        self._name_outputs(node, channels)
        return True

    def _name_outputs(self, node: NodeProto, channels: int) -> None:
        """Gives a moved node blocked outputs, and converts them back for whatever still reads the plain ones."""
        first, padding = node.output[0], -channels % self._block  # all of a node's outputs have one shape
        known = self._plain_values.get(first)
        alike = self._shapes.get(first) == (channels, 1, 1) and not padding  # in both layouts
        for index, plain in enumerate(node.output):
            node.output[index] = blocked = plain if alike else f"{plain}/blocked"
            self._twins[plain] = _Blocked(blocked, channels)
            if alike:
                continue
            if known and len(known.type.tensor_type.shape.dim) == 4:
                self.values.append(helper.make_value_info(blocked, known.type))
                self.values[-1].type.tensor_type.shape.dim[1].dim_value = channels + padding
            self.nodes.append(
                helper.make_node("ReorderOutput", [blocked], [plain], domain=NCHWC, channels=channels)
            )

    def _image_inputs(self, node: NodeProto) -> list[str]:
        if op := custom_op(node):
            return node.input[: op.images]
        if node.op_type == "Gather":
            return [node.input[0]]
        return [name for name in node.input if self._constants.get(name) not in ((), (1,))]

    def _convert_early(self, gather: NodeProto) -> None:
        """Sampling copies each image's features for every sample. Converting them first does so only once."""
        name = gather.input[0]
        shape = self._shapes.get(name, ())
        if name not in self._twins and len(shape) == 3 and shape[0] > 0 and shape[0] % self._block == 0:
            self._twins[name] = _Blocked(f"{name}/blocked", shape[0])
            self.nodes.append(helper.make_node("ReorderInput", [name], [f"{name}/blocked"], domain=NCHWC))

    def _same_shape(self, names: list[str]) -> bool:
        """Broadcasting within an image would pair the wrong elements."""
        shapes = {self._shapes.get(name, (0,)) for name in names}
        return len(names) == 1 or (len(shapes) == 1 and all(shapes.pop()))


def shapes_in(graph: GraphProto) -> dict[str, tuple[int, ...]]:
    """0 stands for an unknown size."""
    return {tensor.name: tuple(tensor.dims) for tensor in graph.initializer} | {
        value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }


def settings_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _needed(nodes: list[NodeProto], outputs: set[str]) -> list[NodeProto]:
    kept, wanted = [], set(outputs)
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(node.input)
    return kept[::-1]


def _taps_first(nodes: list[NodeProto]) -> list[NodeProto]:
    """Pools a layer for novelty right after it is made, while it is in cache and before it would be kept long."""
    made_at = {name: place for place, node in enumerate(nodes) for name in node.output}
    places = [
        made_at.get(node.input[0], place) + 0.5 if node.op_type == "GlobalAveragePool" else place
        for place, node in enumerate(nodes)
    ]
    return [nodes[index] for index in sorted(range(len(nodes)), key=places.__getitem__)]
