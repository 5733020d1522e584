"""A stem that holds ops with no rule: one node that carries its own ONNX graph.

The weight `graph` is the serialised model. Its large tensors are the node's other weights, so that a bundle
stores them once.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ap2serve.backend.devices import choose_device, import_onnxruntime
from ap2serve.backend.ort import session_options
from ap2zoo.errors import ModelError
from ap2zoo.ir.converters import Shape
from ap2zoo.ir.network import INPUT, Network, Node
from ap2zoo.ir.op import OPS, Layer, Op
from ap2zoo.ir.symbols import Symbol
from ap2zoo.moments.base import Moments

GRAPH = "graph"
STEM = "(stem)"  # the node's name, which is no module's path
_SHARED_FROM_VALUES = 256  # smaller tensors may be shapes, which must stay in the graph

_sessions = WeakTensorKeyDictionary()


def take_weights(graph: ir.Graph) -> dict[str, Tensor]:
    """Moves the large tensors out of the graph."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size >= _SHARED_FROM_VALUES:
            weights[name] = torch.tensor(tensor.numpy())
            del graph.initializers[name]
    return weights


def opaque_network(
    model: onnx.ModelProto, weights: dict[str, Tensor], input_shape: Shape, shape: Shape, sizes: Iterable[int]
) -> Network:
    """Of that one node. `sizes` are those of the values inside it, for one image."""
    weights = weights | {GRAPH: torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)}
    keys = {role: f"{STEM}/{role}" for role in weights}
    node = Node(
        STEM, "opaque", (INPUT,), shape, {"largest_activation": max([math.prod(shape), *sizes])}, keys
    )
    return Network(input_shape, (node,), {keys[role]: weight for role, weight in weights.items()})


def quiet_session(model: Path | bytes) -> Any:
    """onnxruntime's own, on the CPU. Failures are raised, and not also printed."""
    options = session_options(choose_device("cpu", torch.get_num_threads()))
    options.log_severity_level = 4
    session = import_onnxruntime().InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )
    session._model_bytes = None  # a second copy of the weights
    return session


def _plain(layer: Layer, x: Tensor) -> Tensor:
    if isinstance(x, Symbol):
        return _inlined(layer, x)
    key = layer.weights[GRAPH]
    if key not in _sessions:
        _sessions[key] = _session(layer)
    session = _sessions[key]
    images = x.detach().float().cpu().contiguous().numpy()
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: images})[0]).to(x)


def _model(layer: Layer) -> onnx.ModelProto:
    return onnx.load_from_string(layer.weights[GRAPH].numpy(force=True).tobytes())


def _session(layer: Layer) -> Any:
    model = _model(layer)
    tensors = {role: weight for role, weight in layer.weights.items() if role != GRAPH}
    model.graph.initializer.extend(
        numpy_helper.from_array(weight.float().cpu().numpy(), role) for role, weight in tensors.items()
    )
    return quiet_session(model.SerializeToString())


def _inlined(layer: Layer, x: Symbol) -> Tensor:
    recorder, model = x.recorder, _model(layer)
    graph = model.graph
    recorder.functions |= {(function.domain, function.name): function for function in model.functions}
    labels = {"": "", graph.input[0].name: x.label}
    labels |= {role: recorder.label(weight) for role, weight in layer.weights.items()}
    for constant in graph.initializer:
        labels[constant.name] = recorder.label(torch.tensor(numpy_helper.to_array(constant)))
    prefix = f"stem{len(recorder.nodes)}/"
    for node in graph.node:
        node.input[:] = [labels.get(name, prefix + name) for name in node.input]
        node.output[:] = [labels.get(name, prefix + name) for name in node.output]
        node.name = ""
        recorder.nodes.append(node)
    return recorder.symbol(prefix + graph.output[0].name, torch.zeros(1, *layer.shape))


def _no_moments(layer: Layer, x: Moments) -> Moments:
    raise ModelError("The model's first layers have no moment rule, so noise cannot pass through them.")


OPS["opaque"] = Op(plain=_plain, moments=_no_moments, steps=False, trainable=False)
