"""A stem that holds ops with no rule: one node that carries its own ONNX graph.

The weight `graph` is the serialised model. Its large tensors are the node's other weights, so that a bundle
stores them once.
"""

import math

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ap2serve.backend.devices import choose_device
from ap2serve.backend.sessions import Session
from ap2zoo.errors import ModelError
from ap2zoo.ir.op import OPS, Layer, Op
from ap2zoo.ir.symbols import Symbol
from ap2zoo.moments.base import Moments

GRAPH = "graph"
STEM = "(stem)"  # the node's name, which is no module's path
_SHARED_FROM_VALUES = 256  # smaller tensors may be shapes, which must stay in the graph

_sessions = WeakTensorKeyDictionary()


def take_weights(graph: onnx.GraphProto) -> dict[str, Tensor]:
    """Moves the large tensors out of the graph."""
    weights = {}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) >= _SHARED_FROM_VALUES:
            weights[tensor.name] = torch.tensor(numpy_helper.to_array(tensor))
            del graph.initializer[index]
    return weights


def as_weight(model: onnx.ModelProto) -> Tensor:
    return torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)


def _plain(layer: Layer, x: Tensor) -> Tensor:
    if isinstance(x, Symbol):
        return _inlined(layer, x)
    key = layer.weights[GRAPH]
    if key not in _sessions:
        _sessions[key] = _session(layer)
    session = _sessions[key]
    images = x.detach().float().cpu().contiguous().numpy()
    return torch.from_numpy(session.run({session.input_names[0]: images})[0]).to(x)


def _model(layer: Layer) -> onnx.ModelProto:
    return onnx.load_from_string(layer.weights[GRAPH].numpy(force=True).tobytes())


def _session(layer: Layer) -> Session:
    model = _model(layer)
    tensors = {role: weight for role, weight in layer.weights.items() if role != GRAPH}
    model.graph.initializer.extend(
        numpy_helper.from_array(weight.float().cpu().numpy(), role) for role, weight in tensors.items()
    )
    return Session(model, choose_device("cpu", torch.get_num_threads()), native=False)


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
