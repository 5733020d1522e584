"""Reads a classifier's ONNX file."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import GraphProto, TensorProto, inliner, numpy_helper
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from ap2serve.bundle.op_definitions import OPSET
from ap2serve.errors import DataError, OptionError
from ap2serve.text import counted, listed
from ap2zoo.errors import ModelError, explained
from ap2zoo.frontends.class_files import NAME_FIELDS, names_in
from ap2zoo.frontends.onnx_files.last_layer import Head, last_layer, scores_behind
from ap2zoo.frontends.onnx_files.stems import Feed, ImportedStem
from ap2zoo.frontends.pytorch.trace import Traced, trace_with_ending
from ap2zoo.frontends.source import LoadOptions, Source
from ap2zoo.ir.network import INPUT, Network
from ap2zoo.ir.run import run_plain
from ap2zoo.ir.symbols import IR_VERSION
from ap2zoo.ops.opaque import STEM, quiet_session

log = logging.getLogger(__name__)

_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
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
        session, size = quiet_session(self._edited or self.path), self.feed.batch or 1
        fed = images.permute(0, 2, 3, 1) if self.feed.channels_last else images
        fed = fed.round().byte() if self.feed.whole_levels else fed
        padded = np.resize(fed.numpy(), (-(-len(images) // size), size, *self.feed.shape))
        rows = [session.run([self.output], {self.feed.name: part})[0].reshape(size, -1) for part in padded]
        return torch.from_numpy(np.concatenate(rows)[: len(images)])


def onnx_classifier(path: Path, options: LoadOptions) -> Source:
    if options.arguments or options.weights:
        raise OptionError(f"{path} holds its own weights, so it takes no --weights or --arg.")
    model, is_edited = _read(path)
    graph = model.graph
    with explained(f"The last layer of {path} cannot be read"):
        feed, scores = _feed(graph, path, options.size), scores_behind(_output(graph))
        if not scores.is_graph_output():
            graph.outputs.append(scores)
            is_edited = True
        edited = ir.to_proto(model).SerializeToString() if is_edited else None
        original = OnnxClassifier(path, feed, str(scores.name), edited)
        features, head = last_layer(scores, str(path))
    with explained(f"{path} cannot be converted to ONNX opset {OPSET}", f"Export it with opset {OPSET}."):
        stem = ImportedStem(graph, feed, features, getattr(head.classifier, "in_features", None))
    opaque, (rest, ending) = _checked(original, stem, head), trace_with_ending(head, stem.feature_shape)
    nodes = (*opaque.nodes, replace(rest.nodes[0], inputs=(STEM,)), *rest.nodes[1:])
    traced = Traced(Network(feed.image_shape, nodes, opaque.weights | rest.weights), ending)
    supplied: dict[str, object] = {"input_shape": feed.image_shape}
    if feed.whole_levels:
        supplied |= {"mean": 0, "std": 1 / 255}
    return Source(path.name, original, supplied, _own_names(model, *rest.output.shape), imported=traced)


def _own_names(model: ir.Model, count: int) -> list[str] | None:
    """From the metadata, where Ultralytics and others write them."""
    for key, text in model.metadata_props.items():
        with suppress(DataError):  # the field may mean something else, and --classes is then asked for
            if key.lower() in NAME_FIELDS and len(names := names_in(text, key)) in (count, max(count, 2)):
                return names
    return None


def _read(path: Path) -> tuple[ir.Model, bool]:
    """In float32, and whether the file had anything in half precision."""
    with explained(
        f"{path} cannot be read as an ONNX model", "Is it whole, with its external data beside it?"
    ):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ModelError(f"{path} is larger than the 2 GiB that an ONNX file can hold.")
        proto = onnx.load(path, "protobuf")
        if not proto.graph.node:
            raise ValueError("it has no graph")
        if proto.functions:
            proto = inliner.inline_local_functions(proto, convert_version=True)
        for value in (*proto.graph.output, *proto.graph.value_info):
            if not value.type.HasField("tensor_type"):  # onnx_ir cannot read the type of ZipMap's result
                value.ClearField("type")
        was_half, model = _widen(proto.graph), ir.from_proto(proto)
        model.ir_version = max(model.ir_version, IR_VERSION)
        passes.RemoveInitializersFromInputsPass()(model)  # old files list them as inputs too
        passes.TopologicalSortPass()(model)  # onnxruntime's converter to float16 loses the order
        passes.LiftConstantsToInitializersPass(size_limit=0)(model)  # some exporters keep weights in nodes
        passes.ClearMetadataAndDocStringPass()(model)  # exporters' notes hold paths of the user's files
    foreign = {f"{node.domain}.{node.op_type}" for node in model.graph.all_nodes() if node.domain}
    if foreign := foreign - {"ai.onnx.ml.ZipMap"}:
        raise ModelError(
            f"{path} uses ops that are not standard ONNX: {listed(sorted(foreign), 5)}. "
            "Give the file as it was exported, before any optimiser."
        )
    return model, was_half


def _widen(graph: GraphProto) -> bool:
    """Makes all that is in half precision float32, and tells whether anything was."""
    values = [value.type.tensor_type for value in (*graph.input, *graph.output, *graph.value_info)]
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(attribute.t for attribute in attributes)]
    found = [_widen(attribute.g) for attribute in attributes if attribute.HasField("g")]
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


def _feed(graph: ir.Graph, path: Path, size: tuple[int, int] | None) -> Feed:
    if len(graph.inputs) != 1:
        found = listed([str(value.name) for value in graph.inputs]) or "none"
        raise ModelError(f"{path} must have one input, the images, and has {found}.")
    (images,) = graph.inputs
    if images.dtype not in (ir.DataType.FLOAT, ir.DataType.UINT8):
        raise ModelError(f"{path} takes {str(images.dtype).lower()} images. Export it in float32.")
    batch, *shape = [max(dim, 0) if isinstance(dim, int) else 0 for dim in images.shape or [0]]  # 0 is free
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
    return Feed(str(images.name), tuple(shape), batch or None, last, images.dtype == ir.DataType.UINT8)


def _written(shape: Sequence[int]) -> str:
    return f"({', '.join(str(size or 'any') for size in shape)})"


def _output(graph: ir.Graph) -> ir.Value:
    """As for a module: the one called `logits`, or else the first that is no label, if there is one."""
    floats = {value.name: value for value in graph.outputs if value.dtype == ir.DataType.FLOAT}
    return floats.get("logits") or next(iter(floats.values()), graph.outputs[0])


def _checked(original: OnnxClassifier, stem: ImportedStem, head: Head) -> Network:
    """The first form of the stem that gives the file's answers for a batch of another size."""
    count = 2 if original.feed.batch == 3 else 3
    images = torch.rand(count, *original.feed.image_shape, generator=torch.Generator().manual_seed(0))
    # Each is brighter than the last, so that an answer in the wrong row shows.
    images *= torch.linspace(0.2, 1, count).view(-1, 1, 1, 1) * (255 if original.feed.whole_levels else 3)
    with explained(f"onnxruntime cannot run {original.path}"):
        expected = original(images)
    if expected.shape[1] != (classes := len(head.classifier.weight)):
        raise ModelError(
            f"{original.path} gives {counted(expected.shape[1], 'value')} for an image, from a last layer of "
            f"{classes}. It must give one for each class."
        )
    scale = expected.abs().max().clamp_min(_LEAST_SCALE)
    for candidate, loops in stem.candidates():
        with suppress(Exception):  # a wrong shape can fail in onnxruntime or in torch
            found = head(run_plain(candidate, {INPUT: images})[STEM])
            if found.shape == expected.shape and (found - expected).abs().max() <= _TOLERANCE * scale:
                if loops:
                    log.info("%s runs in batches of %d, in a loop.", original.path, original.feed.batch or 1)
                return candidate
    raise ModelError(
        f"{original.path} gives other answers once it is split at its last layer. "
        "It must have been exported in evaluation mode, and treat each image alone."
    )
