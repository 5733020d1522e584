"""Brings a bundle of format 1 or 2 to the form of format 3, in memory. No other code knows of those formats.

They do not say which values of a graph are the stem's, nor which convolutions are factorised, so both are found
from the graphs.
"""

from collections.abc import Hashable
from dataclasses import replace

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, shape_inference

from ap2serve.bundle.files import Bundle
from ap2serve.bundle.graphs import GRAPHS, MC, STEM
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.bundle.stem import is_worth_sharing, starting_from
from ap2serve.methods import Method

# Novelty pools maps inside the stem. Pooling them there too keeps the large maps from being handed over.
_POOLS = ("AveragePool", "GlobalAveragePool")


def migrated(bundle: Bundle) -> Bundle:
    """The manifest keeps the `format_version` and the checksums of what is on disk."""
    manifest, graphs = bundle.manifest, [graph for graph in GRAPHS if bundle.has(graph.name)]
    if manifest.format_version >= 3:
        return bundle
    if isinstance(manifest, ImageManifest):
        matched = [graph.name for graph in graphs if graph.family == Method.AP2 and not graph.raw]
        bundle = bundle.amended(
            factorised={name: _factorised(bundle.outline(name)) for name in matched},
            noise=manifest.noise if manifest.capabilities.dropout else "input",
        )
    if not bundle.has(STEM) or not is_worth_sharing(stem := bundle.outline(STEM)):
        return bundle
    models = {g.name: bundle.outline(g.name) for g in graphs if g != MC and not g.input_noise}
    for model in models.values():
        _start_from_stem(model, stem)
    files = {f"{name}.onnx": model.SerializeToString() for name, model in (models | {STEM: stem}).items()}
    return replace(bundle, files={**bundle.files, **files})


def _factorised(model: ModelProto) -> list[str]:
    """The tensor GRAPH/LAYER/scale_out of such a convolution enters a matrix product."""
    reshaped = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Reshape"}
    products = (reshaped.get(node.input[0], "") for node in model.graph.node if node.op_type == "MatMul")
    scales = {name.partition("/")[2] for name in products if name.endswith("/scale_out")}
    return sorted(name.removesuffix("/scale_out") for name in scales)


def _start_from_stem(model: ModelProto, stem: ModelProto) -> None:
    """Changes both in place. The model takes outputs of `stem`, which gains those that it lacked."""
    identities, graph = _Identities(), model.graph
    in_model = identities.of(graph)
    _copy_pools(graph, in_model, stem.graph, identities.of(stem.graph))
    in_stem = identities.of(stem.graph)
    # The declared outputs come last, so that they are chosen over the values that they copy.
    candidates = (*shape_inference.infer_shapes(stem).graph.value_info, *stem.graph.output)
    offered = {in_stem[value.name]: value for value in candidates if _has_a_row_for_each_image(value)}
    same = {name: offered[key] for name, key in in_model.items() if key in offered}
    starting_from([helper.make_value_info(name, value.type) for name, value in same.items()], model)
    for value in [value for value in graph.input if value.name in same]:
        graph.input.remove(value)
        if (output := _as_output(same[value.name], stem.graph)) not in graph.input:
            graph.input.append(output)
        graph.node.insert(0, helper.make_node("Identity", [output.name], [value.name]))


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


def _as_output(value: ValueInfoProto, stem: GraphProto) -> ValueInfoProto:
    if any(output.name == value.name for output in stem.output):
        return value
    name, sizes = f"stem_{value.name}", (dim.dim_value for dim in value.type.tensor_type.shape.dim[1:])
    output = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["images", *sizes])
    if not any(known.name == name for known in stem.output):
        stem.node.append(helper.make_node("Identity", [value.name], [name]))
        stem.output.append(output)
    return output
