"""Reads a classifier's ONNX file."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, TensorProto, helper, inliner
from torch import Tensor, nn

from ap2serve.backend.devices import import_onnxruntime
from ap2serve.bundle.op_definitions import OPSET
from ap2serve.errors import DataError, OptionError
from ap2serve.text import counted, listed
from ap2zoo.errors import ModelError
from ap2zoo.frontends.class_files import NAME_FIELDS, names_in
from ap2zoo.frontends.onnx_files.last_layer import ENDINGS, LastLayer, last_layer, scores_behind
from ap2zoo.frontends.onnx_files.stems import Feed, ImportedStem, all_nodes, float_value, sort_nodes, widen
from ap2zoo.frontends.pytorch.trace import Traced
from ap2zoo.frontends.source import LoadOptions, Source, explained
from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.run import run_plain
from ap2zoo.ops.opaque import GRAPH, STEM, as_weight, take_weights
from ap2zoo.ops.pooling import window

log = logging.getLogger(__name__)

_CLASSIFIER = "classifier"
_MAX_FILE_BYTES = 2**31  # protobuf's own limit
_TOLERANCE = 1e-3
_LEAST_SCALE = 1e-3  # onnxruntime's Sigmoid is off by 1e-7, however small its result


class OnnxClassifier(nn.Module):
    """The file itself, as onnxruntime runs it, for an export to be compared with.

    `edited` takes its place if it is in half precision, or does not give its scores out.
    """

    def __init__(self, path: Path, feed: Feed, output: str, edited: bytes | None) -> None:
        super().__init__()
        self.path, self.feed, self.output, self._edited = path, feed, output, edited

    def forward(self, images: Tensor) -> Tensor:
        session, size = _quiet_session(self._edited or self.path), self.feed.batch or 1
        fed = images.permute(0, 2, 3, 1) if self.feed.channels_last else images
        fed = fed.round().byte() if self.feed.whole_levels else fed
        padded = np.resize(fed.numpy(), (-(-len(images) // size), size, *self.feed.shape))
        rows = [session.run([self.output], {self.feed.name: part})[0].reshape(size, -1) for part in padded]
        return torch.from_numpy(np.concatenate(rows)[: len(images)])


def onnx_classifier(path: Path, options: LoadOptions) -> Source:
    if options.arguments or options.weights:
        raise OptionError(f"{path} holds its own weights, so it takes no --weights or --arg.")
    original, layer, model, weights = _read(path, options.size)
    feed, width = original.feed, None if layer.pool else layer.weight.shape[1]
    with explained(f"{path} cannot be converted to ONNX opset {OPSET}", f"Export it with opset {OPSET}."):
        shapes = {name: weight.shape for name, weight in weights.items()}
        stem = ImportedStem(model, shapes, feed, layer.features, width)
    network = _checked(original, stem, {name: weights[name] for name in stem.weights}, layer)
    supplied: dict[str, object] = {"input_shape": network.input_shape}
    if feed.whole_levels:
        supplied |= {"mean": 0, "std": 1 / 255}
    traced = Traced(
        network, "sigmoid" if "Sigmoid" in layer.endings else "softmax" if layer.endings else None
    )
    return Source(path.name, original, supplied, _own_names(model, len(layer.bias)), imported=traced)


def _own_names(model: ModelProto, count: int) -> list[str] | None:
    """From the metadata, where Ultralytics and others write them."""
    for entry in model.metadata_props:
        with suppress(DataError):  # the field may mean something else, and --classes is then asked for
            if entry.key.lower() in NAME_FIELDS and len(names := names_in(entry.value, entry.key)) in (
                count,
                max(count, 2),
            ):
                return names
    return None


def _read(
    path: Path, size: tuple[int, int] | None
) -> tuple[OnnxClassifier, LastLayer, ModelProto, dict[str, Tensor]]:
    """The model comes without its large tensors, and the memory that held them is freed on return."""
    with explained(
        f"{path} cannot be read as an ONNX model", "Is it whole, with its external data beside it?"
    ):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ModelError(f"{path} is larger than the 2 GiB that an ONNX file can hold.")
        model = onnx.load(path, "protobuf")
        if not model.graph.node:
            raise ValueError("it has no graph")
        if model.functions:
            model = inliner.inline_local_functions(model, convert_version=True)
    graph = model.graph
    foreign = {
        f"{node.domain}.{node.op_type}" for node in all_nodes(graph) if node.domain not in ("", "ai.onnx")
    }
    if foreign := foreign - {"ai.onnx.ml.ZipMap"}:
        raise ModelError(
            f"{path} uses ops that are not standard ONNX: {listed(sorted(foreign), 5)}. "
            "Give the file as it was exported, before any optimiser."
        )
    with explained(f"The last layer of {path} cannot be read"):
        is_edited = widen(graph)
        feed, output = _feed(graph, path, size), _output(graph)
        _lift_constants(graph)
        sort_nodes(graph)
        if (scores := scores_behind(graph, output)) not in [value.name for value in graph.output]:
            graph.output.append(helper.make_empty_tensor_value_info(scores))
            is_edited = True
        model.ir_version = max(
            model.ir_version, 4
        )  # before that, every constant had to be listed as an input
        original = OnnxClassifier(path, feed, scores, model.SerializeToString() if is_edited else None)
        layer = last_layer(graph, scores, str(path))
    weights = take_weights(graph)
    for node in all_nodes(graph):  # exporters' notes hold paths of the user's files
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    return original, layer, onnx.load_from_string(model.SerializeToString()), weights


def _lift_constants(graph: GraphProto) -> None:
    """Some exporters keep weights and shapes in nodes."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _feed(graph: GraphProto, path: Path, size: tuple[int, int] | None) -> Feed:
    stored = {tensor.name for tensor in graph.initializer}  # old files list these as inputs too
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) != 1:
        found = listed([value.name for value in inputs]) or "none"
        raise ModelError(f"{path} must have one input, the images, and has {found}.")
    name, kind = inputs[0].name, inputs[0].type.tensor_type
    if kind.elem_type not in (TensorProto.FLOAT, TensorProto.UINT8):
        found = TensorProto.DataType.Name(kind.elem_type).lower()
        raise ModelError(f"{path} takes {found} images. Export it in float32.")
    batch, *shape = [max(dim.dim_value, 0) for dim in kind.shape.dim] or [0]  # 0 is free
    last = len(shape) == 3 and shape[0] not in (1, 3) and shape[2] in (1, 3)
    if len(shape) == 3 and not shape[0] and not last:
        shape[0] = 3
    if not (len(shape) == 2 or last or (len(shape) == 3 and shape[0] in (1, 3))):
        raise ModelError(
            f"{path} takes {_written([batch, *shape])}, which is no batch of images of 1 or 3 channels."
        )
    sides = slice(0, 2) if last else slice(-2, None)
    if size is None and not all(shape):
        raise OptionError(f"{path} takes images of any size. Give --input-shape, such as 3,224,224.")
    if size and any(own not in (0, given) for own, given in zip(shape[sides], size, strict=True)):
        raise OptionError(f"{path} takes {_written([batch, *shape])}, not images of {size[0]}×{size[1]}.")
    shape[sides] = size or shape[sides]
    return Feed(name, tuple(shape), batch or None, last, kind.elem_type == TensorProto.UINT8)


def _written(shape: Sequence[int]) -> str:
    return f"({', '.join(str(size or 'any') for size in shape)})"


def _output(graph: GraphProto) -> str:
    """As for a module: the one called `logits`, or else the first that is no label, if there is one."""
    names = [value.name for value in graph.output if value.type.tensor_type.elem_type == TensorProto.FLOAT]
    return "logits" if "logits" in names else (names or [graph.output[0].name])[0]


def _checked(
    original: OnnxClassifier, stem: ImportedStem, weights: dict[str, Tensor], layer: LastLayer
) -> Network:
    """With the first form of the stem that gives the file's answers for a batch of another size."""
    count = 2 if original.feed.batch == 3 else 3
    images = torch.rand(count, *stem.image_shape, generator=torch.Generator().manual_seed(0))
    # Each is brighter than the last, so that an answer in the wrong row shows.
    images *= torch.linspace(0.2, 1, count).view(-1, 1, 1, 1) * (255 if original.feed.whole_levels else 3)
    with explained(f"onnxruntime cannot run {original.path}"):
        expected = original(images)
    if expected.shape[1] != len(layer.bias):
        raise ModelError(
            f"{original.path} gives {counted(expected.shape[1], 'value')} for an image, from a last layer of "
            f"{len(layer.bias)}. It must give one for each class."
        )
    scale = expected.abs().max().clamp_min(_LEAST_SCALE)
    head = _head(stem.feature_shape, layer)
    for candidate in stem.candidates():
        with suppress(Exception):  # a wrong shape can fail in onnxruntime or in torch
            found = run_plain(head, {INPUT: _features(candidate, weights, images)})[head.output.name]
            for ending in reversed(layer.endings):
                found = ENDINGS[ending](found)
            if found.shape == expected.shape and (found - expected).abs().max() <= _TOLERANCE * scale:
                if candidate.functions:
                    log.info("%s runs in batches of %d, in a loop.", original.path, original.feed.batch or 1)
                return _network(
                    stem, weights | {GRAPH: as_weight(candidate)}, head, "Sigmoid" in layer.endings
                )
    raise ModelError(
        f"{original.path} gives other answers once it is split at its last layer. "
        "It must have been exported in evaluation mode, and treat each image alone."
    )


def _features(stem: ModelProto, weights: dict[str, Tensor], images: Tensor) -> Tensor:
    """The weights are fed as inputs, which spares a copy of them."""
    model = deepcopy(stem)
    model.graph.input.extend(float_value(name, weight.shape) for name, weight in weights.items())
    feeds = {name: value.numpy() for name, value in {stem.graph.input[0].name: images, **weights}.items()}
    (features,) = _quiet_session(model.SerializeToString()).run(None, feeds)
    return torch.from_numpy(features)


def _quiet_session(model: Path | bytes) -> Any:
    """Failures are raised, and not also printed."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _head(feature_shape: tuple[int, ...], layer: LastLayer) -> Network:
    """From the stem's row of features to the logits."""
    nodes: list[Node] = []

    def then(name: str, op: str, shape: Sequence[int], **fields: Any) -> None:
        nodes.append(Node(name, op, (nodes[-1].name if nodes else INPUT,), tuple(shape), **fields))

    keys = {role: f"{_CLASSIFIER}.{role}" for role in ("weight", "bias")}
    weights = {keys["weight"]: torch.from_numpy(layer.weight), keys["bias"]: torch.from_numpy(layer.bias)}
    if layer.pool:
        names = {"stride": ("strides", 1), "padding": ("pads", 0), "dilation": ("dilations", 1)}
        geometry = {ours: layer.attributes.get(key, [usual] * 2)[:2] for ours, (key, usual) in names.items()}
        maps = torch.conv2d(torch.zeros(feature_shape), weights[keys["weight"]], **geometry).shape
        then("maps", "reshape", feature_shape)
        then(_CLASSIFIER, "conv2d", maps, attributes=geometry | {"groups": 1}, weights=keys)
    else:
        then(_CLASSIFIER, "linear", layer.bias.shape, weights=keys)
    if layer.rectified:
        then("relu", "leaky_relu", nodes[-1].shape, attributes={"alpha": 0.0})
    if layer.pool:
        whole = window(list(maps[1:]), list(maps[1:]), [0], False)
        whole |= {"count_include_pad": True} if layer.pool == "avg_pool2d" else {}
        then("pool", layer.pool, (maps[0], 1, 1), attributes=whole)
        then("scores", "reshape", maps[:1])
    return Network((math.prod(feature_shape),), tuple(nodes), weights)


def _network(stem: ImportedStem, stem_weights: dict[str, Tensor], head: Network, sigmoid: bool) -> Network:
    """As for a module, a final softmax is left to the bundle, and a final sigmoid stays."""
    keys = {role: f"{STEM}/{role}" for role in stem_weights}
    opaque = Node(
        STEM, "opaque", (INPUT,), head.input_shape, {"largest_activation": stem.largest_activation}, keys
    )
    nodes = [opaque, replace(head.nodes[0], inputs=(STEM,)), *head.nodes[1:]]
    if sigmoid:
        nodes.append(Node("sigmoid", "sigmoid", (head.output.name,), head.output.shape))
    weights = {keys[role]: weight for role, weight in stem_weights.items()}
    return Network(stem.image_shape, tuple(nodes), weights | head.weights)
