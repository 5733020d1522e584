"""Makes the layers before the last one into a graph that takes any batch of float32 images, channels first."""

import math
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
    version_converter,
)

from ap2serve.bundle.op_definitions import OPSET

_DOMAIN = "ap2.imported"
_IR_VERSION = 10
_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_IMAGES, _FEATURES = "ap2/images", "ap2/features"  # no exporter names a value so


class Feed(NamedTuple):
    """The file's own input."""

    name: str
    shape: tuple[int, ...]  # of one image, as the file takes it
    batch: int | None  # if it is fixed
    channels_last: bool
    whole_levels: bool  # uint8


class ImportedStem:
    """`weights` are the shapes of the large tensors, which the graphs name but do not hold.

    With no `width`, the features are maps, whose shape is inferred.
    """

    def __init__(
        self,
        model: ModelProto,
        weights: Mapping[str, Iterable[int]],
        feed: Feed,
        features: str,
        width: int | None,
    ) -> None:
        self._feed = feed
        nodes = _needed(model.graph.node, features)
        read = {name for node in nodes for name in _reads(node)}
        self.weights = [name for name in weights if name in read]
        constants = [tensor for tensor in model.graph.initializer if tensor.name in read]
        element = TensorProto.UINT8 if feed.whole_levels else TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(feed.name, element, (feed.batch or 1, *feed.shape))]
        inputs += [float_value(name, weights[name]) for name in self.weights]
        graph = helper.make_graph(
            nodes, "stem", inputs, [helper.make_empty_tensor_value_info(features)], constants
        )
        opsets = [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
        cut = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        converted = version_converter.convert_version(
            shape_inference.infer_shapes(cut, data_prop=True), OPSET
        )
        self._graph: GraphProto = converted.graph
        inferred = self._graph.output[0].type.tensor_type.shape.dim[1:]
        self.feature_shape = (width,) if width else tuple(dim.dim_value for dim in inferred)
        if not width and (len(inferred) != 3 or not all(self.feature_shape)):
            raise ValueError("the shape that its last convolution reads is unknown")
        self._width = math.prod(self.feature_shape)

    @property
    def largest_activation(self) -> int:
        """Values in the largest tensor of one image."""
        shapes = (value.type.tensor_type.shape.dim for value in self._graph.value_info)
        sizes = (math.prod(dim.dim_value or 1 for dim in dims) for dims in shapes)
        return max(max(sizes, default=0) // (self._feed.batch or 1), self._width)

    def candidates(self) -> Iterator[ModelProto]:
        """Fastest first. Only running one shows whether it is right."""
        if not any(any(_subgraphs(node)) for node in self._graph.node):
            graph = deepcopy(self._graph)
            if self._feed.batch:
                _free_reshapes(graph, self._feed.batch)
            yield self._model(
                [*self._adapter(_IMAGES), *graph.node, *self._rows(_FEATURES)], graph.initializer
            )
        yield self._looped()

    def _adapter(self, images: str) -> list[NodeProto]:
        nodes = [helper.make_node("Identity", [images], ["ap2/fed0"])]

        def then(op: str, *others: str, **attributes: Any) -> None:
            nodes.append(
                helper.make_node(op, [nodes[-1].output[0], *others], [f"ap2/fed{len(nodes)}"], **attributes)
            )

        if self._feed.channels_last:
            then("Transpose", perm=[0, 2, 3, 1])
        if len(self._feed.shape) == 2:
            then("Reshape", "ap2/fed_shape")
        if self._feed.whole_levels:
            then("Round")
            then("Cast", to=TensorProto.UINT8)
        nodes[-1].output[0] = self._feed.name
        return [_integers("ap2/fed_shape", [-1, *self._feed.shape]), *nodes]

    def _rows(self, name: str) -> list[NodeProto]:
        return [
            _integers(f"{name}/shape", [-1, self._width]),
            helper.make_node("Reshape", [self._graph.output[0].name, f"{name}/shape"], [name]),
        ]

    def _looped(self) -> ModelProto:
        """Feeds the file batches of its own size in turn, and pads the last.

        The loop is inside a function, which names all that it reads. So no later rewrite needs to know of loops.
        """
        size, graph = self._feed.batch or 1, self._graph
        body = helper.make_graph(
            [*self._adapter("ap2/part"), *graph.node, *self._rows("ap2/rows")],
            "batch",
            [float_value("ap2/part", (size, *self.image_shape))],
            [float_value("ap2/rows", (size, self._width))],
        )
        node = helper.make_node
        numbers = {"zero": [0], "size": [size], "parts_shape": [-1, size, *self.image_shape]}
        nodes = [
            *(_integers(f"ap2/{name}", values) for name, values in numbers.items()),
            _integers("ap2/all_shape", [-1, self._width]),
            node("Shape", [_IMAGES], ["ap2/count"], end=1),
            node("Neg", ["ap2/count"], ["ap2/negative"]),
            node("Mod", ["ap2/negative", "ap2/size"], ["ap2/missing"]),
            node("Concat", ["ap2/zero", "ap2/missing"], ["ap2/pads"], axis=0),
            node("Pad", [_IMAGES, "ap2/pads", "", "ap2/zero"], ["ap2/padded"]),
            node("Reshape", ["ap2/padded", "ap2/parts_shape"], ["ap2/parts"]),
            node("Scan", ["ap2/parts"], ["ap2/results"], body=body, num_scan_inputs=1),
            node("Reshape", ["ap2/results", "ap2/all_shape"], ["ap2/all"]),
            node("Slice", ["ap2/all", "ap2/zero", "ap2/count", "ap2/zero"], [_FEATURES]),
        ]
        # Small constants are shapes and axes, which inference must see inside the loop.
        inner = next(attribute.g for each in nodes for attribute in each.attribute if attribute.HasField("g"))
        inner.initializer.extend(graph.initializer)
        inputs = [_IMAGES, *self.weights]
        model = self._model([node("InBatches", inputs, [_FEATURES], domain=_DOMAIN)], ())
        model.functions.append(
            helper.make_function(_DOMAIN, "InBatches", inputs, [_FEATURES], nodes, model.opset_import)
        )
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
        return model

    @property
    def image_shape(self) -> tuple[int, ...]:
        shape = self._feed.shape
        return (shape[2], *shape[:2]) if self._feed.channels_last else (1, *shape)[-3:]

    def _model(self, nodes: list[NodeProto], constants: Iterable[TensorProto]) -> ModelProto:
        images, features = (
            float_value(_IMAGES, ("images", *self.image_shape)),
            float_value(_FEATURES, ("images", self._width)),
        )
        graph = helper.make_graph(_needed(nodes, _FEATURES), "stem", [images], [features], list(constants))
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION
        )


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Those in branches and loops too."""
    for node in graph.node:
        yield node
        for inner in _subgraphs(node):
            yield from all_nodes(inner)


def sort_nodes(graph: GraphProto) -> None:
    """Into running order, which onnxruntime's converter to float16 does not keep."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = {
        index: [makers[name] for name in _reads(node) if name in makers] for index, node in enumerate(nodes)
    }
    if any(source > index for index in sources for source in sources[index]):
        graph.ClearField("node")
        graph.node.extend(nodes[index] for index in TopologicalSorter(sources).static_order())


def widen(graph: GraphProto) -> bool:
    """Makes all that is in half precision float32, and tells whether anything was."""
    values = [value.type.tensor_type for value in (*graph.input, *graph.output, *graph.value_info)]
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(attribute.t for attribute in attributes)]
    found = [widen(inner) for node in graph.node for inner in _subgraphs(node)]
    for tensor in (tensor for tensor in tensors if tensor.data_type in _HALF):
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
        )
        found.append(True)
    for value in (value for value in values if value.elem_type in _HALF):
        value.elem_type = TensorProto.FLOAT
        found.append(True)
    for cast in (each for each in attributes if each.name in ("to", "dtype") and each.i in _HALF):
        cast.i = TensorProto.FLOAT
        found.append(True)
    return any(found)


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _reads(node: NodeProto) -> list[str]:
    inner = (name for graph in _subgraphs(node) for each in all_nodes(graph) for name in each.input)
    return [name for name in (*node.input, *inner) if name]


def _needed(nodes: Iterable[NodeProto], output: str) -> list[NodeProto]:
    kept, wanted = [], {output}
    for node in reversed(list(nodes)):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(_reads(node))
    return kept[::-1]


def _free_reshapes(graph: GraphProto, batch: int) -> None:
    """In a convolutional network, the batch's size is written only at the start of reshapes."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            first, *rest = numpy_helper.to_array(constants[node.input[1]]).tolist() or [None]
            if first == batch:
                node.input[1] = f"{node.output[0]}/any_batch"
                shape = np.array([0 if -1 in rest else -1, *rest], np.int64)
                graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
                del node.attribute[:]  # `allowzero`


def float_value(name: str, shape: Iterable[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, list(shape))


def _integers(name: str, values: list[int]) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.int64)))
