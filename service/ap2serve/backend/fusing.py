"""Folding the depthwise half of a factorised variance convolution into the op that makes the variance.

On its own it is bound by memory, and gains nothing from a second thread. The fused ops exist only in
graphs lowered to the blocked layout, never in a bundle; service/kernels/filtered.h implements them.
"""

from collections import defaultdict

from onnx import GraphProto, NodeProto, TypeProto, helper

from ap2serve.backend.blocked import NCHWC
from ap2serve.bundle.op_definitions import DOMAIN, custom_op

_BLOCKS = (8, 16)


def fuse_filters(graph: GraphProto, block: int) -> None:
    """Rewrite, in place, a graph that `keep_blocked` has been through."""
    if block not in _BLOCKS:
        return
    types = {value.name: value.type for value in graph.value_info}
    constants = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    readers = readers_in(graph)
    absorbed = set()
    for node in graph.node:
        variance = node.output[-1]
        if not (op := custom_op(node)) or not op.filters or variance not in types:
            continue
        conv, *others = readers[variance] or [node]
        if others or conv.domain != NCHWC or not (window := depthwise_window(conv, constants)):
            continue
        stride, pad = window
        node.input.append(conv.input[1])
        node.output[-1] = conv.output[0]
        absorbed.add(conv.output[0])
        graph.value_info.append(helper.make_value_info(conv.output[0], _filtered(types[variance], *window)))
        if len(node.output) == 2:  # it makes the means too
            pools = (one.output[0] for one in readers[node.output[0]] if one.op_type == "GlobalAveragePool")
            node.output.append(next(pools, f"{node.output[0]}/pooled"))
            absorbed.add(node.output[-1])
        node.op_type = f"Filtered{node.op_type}"
        settings = {"block": block, "stride": stride, "pad": pad}
        node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())
    kept = [node for node in graph.node if node.output[0] not in absorbed or node.domain == DOMAIN]
    del graph.node[:]
    graph.node.extend(kept)


def readers_in(graph: GraphProto) -> defaultdict[str, list[NodeProto]]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def depthwise_window(conv: NodeProto, shapes: dict[str, tuple[int, ...]]) -> tuple[int, int] | None:
    """The stride and padding of a bare 3×3 depthwise convolution, if they are the same on both axes."""
    if (conv.op_type, len(conv.input)) != ("Conv", 2):
        return None
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in conv.attribute}
    strides, pads = set(given.get("strides", [1])), set(given.get("pads", [0]))
    suits = (
        shapes.get(conv.input[1]) == (given.get("group"), 1, 3, 3)
        and "activation" not in given
        and given.get("auto_pad", b"NOTSET") == b"NOTSET"
        and set(given.get("dilations", [1])) == {1}
        and len(strides) == 1
        and pads in ({0}, {1})
    )
    return (strides.pop(), pads.pop()) if suits else None


def _filtered(before: TypeProto, stride: int, pad: int) -> TypeProto:
    after = TypeProto()
    after.CopyFrom(before)
    for axis in after.tensor_type.shape.dim[2:]:
        if axis.dim_value:
            axis.dim_value = (axis.dim_value + 2 * pad - 3) // stride + 1
        else:
            axis.Clear()
    return after
