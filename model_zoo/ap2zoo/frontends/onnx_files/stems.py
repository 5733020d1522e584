"""Makes the layers before the last one into a graph that takes any batch of float32 images, channels first."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ap2serve.bundle.op_definitions import OPSET
from ap2zoo.ir.network import Network
from ap2zoo.ir.symbols import IR_VERSION, Recorder
from ap2zoo.ops.opaque import opaque_network, take_weights

_DOMAIN = "ap2.imported"
_IMAGES, _FEATURES = "ap2/images", "ap2/features"  # no exporter names a value so


class Feed(NamedTuple):
    """The file's own input."""

    name: str
    shape: tuple[int, ...]  # of one image, as the file takes it
    batch: int | None  # if it is fixed
    channels_last: bool
    whole_levels: bool  # uint8

    @property
    def image_shape(self) -> tuple[int, ...]:
        return (self.shape[2], *self.shape[:2]) if self.channels_last else (1, *self.shape)[-3:]


class ImportedStem:
    """With no `width`, the features are maps, whose shape is inferred."""

    def __init__(self, whole: ir.Graph, feed: Feed, features: ir.Value, width: int | None) -> None:
        self._feed, self._batch = feed, feed.batch or 1
        graph = ir.convenience.extract(whole, [feed.name], [features])
        for value in (value for node in graph for value in node.outputs):  # they are inferred anew
            value.shape = value.type = None
        graph.inputs[0].shape = ir.Shape([self._batch, *feed.shape])
        constants = dict(graph.initializers)
        self._weights = take_weights(graph)
        graph.inputs.extend(constants[name] for name in self._weights)  # the converter needs their shapes
        model = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION))
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
        self._graph: GraphProto = onnx.version_converter.convert_version(inferred, OPSET).graph
        maps = self._graph.output[0].type.tensor_type.shape.dim[1:]
        self.feature_shape = (width,) if width else tuple(dim.dim_value for dim in maps)
        if not width and (len(maps) != 3 or not all(self.feature_shape)):
            raise ValueError("the shape that its last convolution reads is unknown")

    def candidates(self) -> Iterator[tuple[Network, bool]]:
        """Fastest first, each with whether it loops. Only running one shows whether it is right."""
        if not any(attribute.HasField("g") for node in self._graph.node for attribute in node.attribute):
            graph = self._adapted(_IMAGES, "images")
            if self._feed.batch:
                _free_reshapes(graph, self._feed.batch)
            yield self._network(_model(graph)), False
        yield self._network(self._looped()), True

    def _network(self, model: ModelProto) -> Network:
        shapes = (value.type.tensor_type.shape.dim for value in self._graph.value_info)
        sizes = (math.prod(dim.dim_value or 1 for dim in dims) // self._batch for dims in shapes)
        return opaque_network(model, self._weights, self._feed.image_shape, self.feature_shape, sizes)

    def _adapted(self, images: str, batch: int | str) -> GraphProto:
        """The file's nodes, between those that give them their own kind of input and those that shape the features."""
        feed, new = self._feed, Recorder("ap2/adapter/")
        fed = new.op("Transpose", images, perm=[0, 2, 3, 1]) if feed.channels_last else images
        if len(feed.shape) == 2:
            fed = new.op("Reshape", fed, [-1, *feed.shape])
        if feed.whole_levels:
            fed = new.op("Cast", new.op("Round", fed), to=TensorProto.UINT8)
        new.nodes += [helper.make_node("Identity", [fed], [feed.name]), *self._graph.node]
        features = new.op("Reshape", self._graph.output[0].name, [-1, *self.feature_shape])
        graph = self._between(images, new.nodes, features, batch)
        graph.initializer.extend([*new.constants.values(), *self._graph.initializer])
        return graph

    def _looped(self) -> ModelProto:
        """Feeds the file batches of its own size in turn, and pads the last.

        The loop is inside a function, which names all that it reads. So no later rewrite needs to know of loops.
        """
        new = Recorder("ap2/loop/")
        count = new.op("Shape", _IMAGES, end=1)
        missing = new.op("Mod", new.op("Neg", count), [self._batch])
        padded = new.op("Pad", _IMAGES, new.op("Concat", [0], missing, axis=0), None, [0])
        parts = new.op("Reshape", padded, [-1, self._batch, *self._feed.image_shape])
        results = new.op("Scan", parts, body=self._adapted("ap2/part", self._batch), num_scan_inputs=1)
        features = new.op("Slice", new.op("Reshape", results, [-1, *self.feature_shape]), [0], count, [0])
        constants = [
            helper.make_node("Constant", [], [each.name], value=each) for each in new.constants.values()
        ]
        inputs = [_IMAGES, *self._weights]
        call = helper.make_node("InBatches", inputs, [_FEATURES], domain=_DOMAIN)
        model = _model(self._between(_IMAGES, [call], _FEATURES, "images"))
        model.functions.append(
            helper.make_function(
                _DOMAIN, "InBatches", inputs, [features], constants + new.nodes, model.opset_import
            )
        )
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
        return model

    def _between(self, images: str, nodes: list[NodeProto], features: str, batch: int | str) -> GraphProto:
        given = helper.make_tensor_value_info(images, TensorProto.FLOAT, [batch, *self._feed.image_shape])
        result = helper.make_tensor_value_info(features, TensorProto.FLOAT, [batch, *self.feature_shape])
        return helper.make_graph(nodes, "stem", [given], [result])


def _model(graph: GraphProto) -> ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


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
