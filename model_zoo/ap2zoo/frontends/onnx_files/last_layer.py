"""Walks back from a graph's output to its last linear layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from ap2zoo.errors import ModelError

_KEEP_VALUES = ("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Cast")
ENDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "Softmax": lambda x: x.softmax(1),
    "LogSoftmax": lambda x: x.log_softmax(1),
    "Log": Tensor.log,
    "Exp": Tensor.exp,
    "Sigmoid": Tensor.sigmoid,
}
_PICKS = ("ArgMax", "TopK", "ZipMap")
_POOLS = dict.fromkeys(("GlobalAveragePool", "AveragePool", "ReduceMean"), "avg_pool2d")
_POOLS |= dict.fromkeys(("GlobalMaxPool", "MaxPool", "ReduceMax"), "max_pool2d")


class LastLayer(NamedTuple):
    features: str  # the value that it reads
    weight: NDArray[np.float32]  # (outputs, features), or a convolution's own if there is a pool
    bias: NDArray[np.float32]
    endings: list[str]  # the ops after it, from the output backwards
    rectified: bool  # by a ReLU straight after it
    pool: str | None  # our op that then takes each class's map to its score
    attributes: dict[str, Any]  # of its ONNX node


def scores_behind(graph: GraphProto, output: str) -> str:
    """The value before a choice of the best classes, or before probabilities become percentages."""
    constants, scores = _Constants(graph), output
    while node := constants.makers.get(output):
        step = _scale_and_shift(node, constants)
        if node.op_type in _PICKS:
            output = scores = node.input[0]
        elif node.op_type in _KEEP_VALUES or (step and np.array_equal(step[1], [100])):
            output = step[0] if step else node.input[0]
        else:
            return output if node.op_type in ("Softmax", "Sigmoid") else scores
    return scores


def last_layer(graph: GraphProto, output: str, file: str) -> LastLayer:
    """Constant scales and shifts after the layer, such as a temperature or a batch norm, are folded into it."""
    constants = _Constants(graph)
    endings: list[str] = []
    scale, shift = np.ones(1), np.zeros(1)  # output = endings(pool(relu(scale × value + shift)))
    node, at_the_end, rectified, pool = constants.makers.get(output), True, False, None
    while node is not None:
        source = node.input[0] if node.input else ""
        if layer := _linear(node, constants, pooled=pool is not None):
            weight, bias = layer
            weight, bias = (scale * weight.T).T, (scale * bias + shift) * np.ones(len(weight))
            weight, bias = weight.astype(np.float32, order="C"), bias.astype(np.float32)
            return LastLayer(source, weight, bias, endings, rectified, pool, _attributes(node))
        if at_the_end and (ending := _ending(node, constants)):
            endings += ending[1]
            source = ending[0]
        elif step := _scale_and_shift(node, constants):
            source, inner_scale, inner_shift = step
            scale, shift, at_the_end = scale * inner_scale, scale * inner_shift + shift, False
        elif node.op_type in _POOLS and not pool and (scale > 0).all():
            pool, at_the_end = _POOLS[node.op_type], False
        elif node.op_type == "Relu" and (scale > 0).all() and not shift.any():
            rectified, at_the_end = True, False
        elif node.op_type not in _KEEP_VALUES:
            break
        node = constants.makers.get(source)
    met = f"{node.op_type} comes" if node else "nothing comes"
    raise ModelError(
        f"{file} does not end in a linear layer: {met} before its output {output!r}. It must end in a Gemm, MatMul "
        "or Conv, and then at most a ReLU, a global pool and a softmax or sigmoid. Export it without quantisation "
        "or post-processing, or export the PyTorch model itself."
    )


class _Constants:
    def __init__(self, graph: GraphProto) -> None:
        self.makers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._known = set(self._stored)
        for node in graph.node:
            if self._known.issuperset(filter(None, node.input)) and node.op_type not in ("If", "Loop"):
                self._known.update(node.output)

    def hold(self, *names: str) -> bool:
        return self._known.issuperset(filter(None, names))

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Exporters may leave a weight's transpose or reshape unfolded."""
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self.makers[name]
        feeds = {source: self[source] for source in node.input if source}
        return np.asarray(ReferenceEvaluator(node).run([name], feeds)[0])  # type: ignore[index]


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _ending(node: NodeProto, constants: _Constants) -> tuple[str, list[str]] | None:
    """What it reads, and the `ENDINGS` that it stands for. Some exporters write a softmax out."""
    makers = [constants.makers.get(name) for name in node.input]
    match node.op_type, *(maker and maker.op_type for maker in makers):
        case "Div", "Exp", "ReduceSum" if makers[0]:
            return makers[0].input[0], ["Softmax"]
        case "Sub", _, "ReduceLogSumExp":
            return node.input[0], ["LogSoftmax"]
        case "Sub", _, "ReduceMax":  # only keeps a softmax from overflowing
            return node.input[0], []
    return (node.input[0], [node.op_type]) if node.op_type in ENDINGS else None


def _linear(node: NodeProto, constants: _Constants, pooled: bool) -> tuple[NDArray[Any], NDArray[Any]] | None:
    if node.op_type not in ("Gemm", "MatMul", "Conv") or not constants.hold(*node.input[1:]):
        return None
    given, weight = _attributes(node), constants[node.input[1]]
    bias = constants[node.input[2]].ravel() if any(node.input[2:]) else np.zeros(1)
    if weight.dtype != np.float32 or given.get("transA") or given.get("group", 1) > 1:
        return None
    if pooled:
        return (weight, bias) if weight.ndim == 4 else None
    if node.op_type == "Conv":
        return None if any(given.get("pads", ())) else (weight.reshape(len(weight), -1), bias)
    if weight.ndim != 2:
        return None
    return given.get("alpha", 1) * (weight if given.get("transB") else weight.T), given.get("beta", 1) * bias


def _scale_and_shift(node: NodeProto, constants: _Constants) -> tuple[str, Any, Any] | None:
    """For a node that gives scale × source + shift."""
    sources = list(node.input)
    if node.op_type in ("Add", "Mul") and constants.hold(sources[0]):
        sources.reverse()
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "BatchNormalization") or not constants.hold(
        *sources[1:]
    ):
        return None
    first, *others = (constants[name].astype(np.float64).ravel() for name in sources[1:])
    match node.op_type:
        case "Add" | "Sub":
            return sources[0], 1, first if node.op_type == "Add" else -first
        case "Mul" | "Div":
            return sources[0], first if node.op_type == "Mul" else 1 / first, 0
    bias, mean, variance = others
    scale = first / np.sqrt(variance + _attributes(node).get("epsilon", 1e-5))
    return sources[0], scale, bias - mean * scale
