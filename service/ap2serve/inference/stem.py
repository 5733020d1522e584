"""Cutting the stem, all that comes before the first noise, out of the graphs that repeat it.

On disk each graph is whole, so that it runs alone. For a real backbone the stem is nearly all of the weights
and of the time, so at load the graphs are made to start from its outputs instead.
"""

import math
from collections.abc import Hashable, Iterable

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, shape_inference

# Below this, handing values from one session to the next costs more than sharing saves.
MIN_SHARED_WEIGHTS = 500_000

# Novelty pools maps inside the stem. Pooling them there too keeps the large maps from being handed over.
_POOLS = ("AveragePool", "GlobalAveragePool")


def is_worth_sharing(stem: ModelProto) -> bool:
    return sum(math.prod(tensor.dims) for tensor in stem.graph.initializer) >= MIN_SHARED_WEIGHTS


def share_stem(stem: ModelProto, models: Iterable[ModelProto]) -> None:
    """Changes the models in place. Each takes outputs of `stem`, which gains those that it lacked."""
    identities = _Identities()
    for model in models:
        in_model = identities.of(model.graph)
        _copy_pools(model.graph, in_model, stem.graph, identities.of(stem.graph))
        in_stem = identities.of(stem.graph)
        # The declared outputs come last, so that they are chosen over the values that they copy.
        candidates = (*shape_inference.infer_shapes(stem).graph.value_info, *stem.graph.output)
        offered = {in_stem[value.name]: value for value in candidates if _has_a_row_for_each_image(value)}
        _cut(
            model.graph, {name: offered[key] for name, key in in_model.items() if key in offered}, stem.graph
        )


class _Identities:
    """Numbers values so that those computed alike get the same number, whatever each graph calls them."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, graph: GraphProto) -> dict[str, int]:
        found = {name: self._number(name) for name in ("", *(value.name for value in graph.input))}
        for tensor in graph.initializer:
            content = (
                tensor.name if tensor.external_data else (tensor.data_type, *tensor.dims, tensor.raw_data)
            )
            found[tensor.name] = self._number(content)
        for node in graph.node:
            settings = tuple(attribute.SerializeToString() for attribute in node.attribute)
            call = (node.domain, node.op_type, settings, tuple(found[name] for name in node.input))
            for place, name in enumerate(node.output):
                if name:
                    found[name] = call[-1][0] if node.op_type == "Identity" else self._number((call, place))
        return found

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _copy_pools(
    graph: GraphProto, in_graph: dict[str, int], stem: GraphProto, in_stem: dict[str, int]
) -> None:
    names = {key: name for name, key in in_stem.items()}
    for node in graph.node:
        if (
            node.op_type in _POOLS
            and in_graph[node.input[0]] in names
            and in_graph[node.output[0]] not in names
        ):
            copy = helper.make_node(
                node.op_type, [names[in_graph[node.input[0]]]], [f"pooled_{len(stem.node)}"]
            )
            copy.attribute.extend(node.attribute)
            stem.node.append(copy)


def _has_a_row_for_each_image(value: ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    fixed = [dim.HasField("dim_value") for dim in tensor.shape.dim]
    return tensor.elem_type == TensorProto.FLOAT and fixed[:1] == [False] and all(fixed[1:])


def _cut(graph: GraphProto, offered: dict[str, ValueInfoProto], stem: GraphProto) -> None:
    needed = {value.name for value in graph.output}
    nodes, taken = [], {}
    for node in reversed(graph.node):
        wanted = [name for name in node.output if name in needed]
        if not all(name in offered for name in wanted):
            needed.update(node.input)
            nodes.append(node)
            continue
        for name in wanted:
            output = _as_output(offered[name], stem)
            taken[output.name] = output
            nodes.append(helper.make_node("Identity", [output.name], [name]))
    inputs = [*taken.values(), *(value for value in graph.input if value.name in needed)]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    graph.CopyFrom(helper.make_graph(nodes[::-1], graph.name, inputs, graph.output, weights))


def _as_output(value: ValueInfoProto, stem: GraphProto) -> ValueInfoProto:
    if any(output.name == value.name for output in stem.output):
        return value
    name, sizes = f"stem_{value.name}", (dim.dim_value for dim in value.type.tensor_type.shape.dim[1:])
    output = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["images", *sizes])
    if not any(known.name == name for known in stem.output):
        stem.node.append(helper.make_node("Identity", [value.name], [name]))
        stem.output.append(output)
    return output
