"""Walks back from a graph's output to its last linear layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from ap2zoo.errors import ModelError
from ap2zoo.ir.symbols import IR_VERSION

_Step = Callable[[Tensor], Tensor]

_KEEP_VALUES = ("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Cast")
_PICKS = ("ArgMax", "TopK", "ZipMap")
_ENDINGS: dict[str, _Step] = {
    "Softmax": partial(torch.softmax, dim=1),
    "LogSoftmax": partial(torch.log_softmax, dim=1),
    "Log": torch.log,
    "Exp": torch.exp,
    "Sigmoid": torch.sigmoid,
}
_POOLS: dict[str, _Step] = {
    **dict.fromkeys(("GlobalAveragePool", "AveragePool", "ReduceMean"), lambda x: x.mean((2, 3))),
    **dict.fromkeys(
        ("GlobalMaxPool", "MaxPool", "ReduceMax"), lambda x: F.max_pool2d(x, x.shape[2:]).flatten(1)
    ),
}


class Head(nn.Module):
    """The last layer and the steps after it, as a module that can be traced like any other."""

    def __init__(self, classifier: nn.Linear | nn.Conv2d, steps: Sequence[_Step]) -> None:
        super().__init__()
        self.classifier, self._steps = classifier.requires_grad_(False), steps

    def forward(self, features: Tensor) -> Tensor:
        scores: Tensor = self.classifier(features)
        for step in self._steps:
            scores = step(scores)
        return scores


def scores_behind(output: ir.Value) -> ir.Value:
    """The value before a choice of the best classes, or before probabilities become percentages."""
    scores = output
    while node := output.producer():
        step = _scale_and_shift(node)
        if node.op_type in _PICKS:
            output = scores = _inputs(node)[0]
        elif node.op_type in _KEEP_VALUES or (step and np.array_equal(step[1], [100])):
            output = step[0] if step else _inputs(node)[0]
        else:
            return output if node.op_type in ("Softmax", "Sigmoid") else scores
    return scores


def last_layer(output: ir.Value, file: str) -> tuple[ir.Value, Head]:
    """Also what it reads. Constant scales and shifts after it, such as a batch norm's, are folded into it."""
    steps: list[_Step] = []  # from the output backwards
    scale, shift = np.ones(1), np.zeros(1)  # output = steps(scale × value + shift)
    node, at_the_end, pooled = output.producer(), True, False
    while node is not None and node.inputs:
        source = _inputs(node)[0]
        if layer := _weight_and_bias(node, pooled):
            weight, bias = layer
            return source, Head(_module(node, (scale * weight.T).T, scale * bias + shift), steps[::-1])
        if at_the_end and (ending := _ending(node)):
            source = ending[0]
            steps += ending[1]
        elif step := _scale_and_shift(node):
            source, inner_scale, inner_shift = step
            scale, shift, at_the_end = scale * inner_scale, scale * inner_shift + shift, False
        elif node.op_type in _POOLS and not pooled and (scale > 0).all():
            pooled, at_the_end = True, False
            steps.append(_POOLS[node.op_type])
        elif node.op_type == "Relu" and (scale > 0).all() and not shift.any():
            at_the_end = False
            steps.append(torch.relu)
        elif node.op_type not in _KEEP_VALUES:
            break
        node = source.producer()
    met = f"{node.op_type} comes" if node else "nothing comes"
    raise ModelError(
        f"{file} does not end in a linear layer: {met} before its output {output.name!r}. It must end in a Gemm, "
        "MatMul or Conv, and then at most a ReLU, a global pool and a softmax or sigmoid. Export it without "
        "quantisation or post-processing, or export the PyTorch model itself."
    )


def _inputs(node: ir.Node) -> list[ir.Value]:
    """Without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def _constants(values: Sequence[ir.Value]) -> list[NDArray[Any]]:
    """Empty if any depends on the images. Exporters may leave a weight's transpose or reshape unfolded."""
    assert values[0].graph is not None
    try:
        graph = ir.convenience.extract(values[0].graph, [], values)
    except ValueError:
        return []
    evaluator = ReferenceEvaluator(ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)))
    return [np.asarray(result) for result in evaluator.run(None, {})]


def _ending(node: ir.Node) -> tuple[ir.Value, list[_Step]] | None:
    """What it reads, and the steps that it stands for. Some exporters write a softmax out."""
    sources = _inputs(node)
    makers = [source.producer() for source in sources]
    match node.op_type, *(maker and maker.op_type for maker in makers):
        case "Div", "Exp", "ReduceSum" if makers[0]:
            return _inputs(makers[0])[0], [_ENDINGS["Softmax"]]
        case "Sub", _, "ReduceLogSumExp":
            return sources[0], [_ENDINGS["LogSoftmax"]]
        case "Sub", _, "ReduceMax":  # only keeps a softmax from overflowing
            return sources[0], []
    return (sources[0], [_ENDINGS[node.op_type]]) if node.op_type in _ENDINGS else None


def _weight_and_bias(node: ir.Node, pooled: bool) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The weight is (outputs, features), or a convolution's own if its maps are pooled."""
    if node.op_type not in ("Gemm", "MatMul", "Conv") or not (constants := _constants(_inputs(node)[1:])):
        return None
    given, weight, bias = (
        node.attributes,
        constants[0],
        constants[1].ravel() if constants[1:] else np.zeros(1),
    )
    if weight.dtype != np.float32 or given.get_int("transA") or given.get_int("group", 1) > 1:
        return None
    if pooled:
        return (weight, bias) if weight.ndim == 4 else None
    if node.op_type == "Conv":
        return None if any(given.get_ints("pads", ())) else (weight.reshape(len(weight), -1), bias)
    if weight.ndim != 2:
        return None
    weight = weight if given.get_int("transB") else weight.T
    return given.get_float("alpha", 1.0) * weight, given.get_float("beta", 1.0) * bias


def _module(node: ir.Node, weight: NDArray[Any], bias: NDArray[Any]) -> nn.Linear | nn.Conv2d:
    outputs, inputs, *kernel = weight.shape
    usual = {"strides": 1, "pads": 0, "dilations": 1}
    geometry: Any = [
        kernel,
        *(node.attributes.get_ints(name, [size] * 2)[:2] for name, size in usual.items()),
    ]
    layer = nn.Conv2d(inputs, outputs, *geometry) if kernel else nn.Linear(inputs, outputs)
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias).expand(outputs)})
    return layer


def _scale_and_shift(node: ir.Node) -> tuple[ir.Value, Any, Any] | None:
    """For a node that gives scale × source + shift."""
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "BatchNormalization"):
        return None
    source, *terms = _inputs(node)
    if node.op_type in ("Add", "Mul") and _constants([source]):
        source, terms = terms[0], [source]
    if not (constants := _constants(terms)):
        return None
    first, *others = (constant.astype(np.float64).ravel() for constant in constants)
    match node.op_type:
        case "Add" | "Sub":
            return source, 1, first if node.op_type == "Add" else -first
        case "Mul" | "Div":
            return source, first if node.op_type == "Mul" else 1 / first, 0
    bias, mean, variance = others
    scale = first / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return source, scale, bias - mean * scale
