"""A stem's graph in float16 or int8. Its input and its outputs stay in float32."""

import copy
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from ap2serve.backend.devices import import_onnxruntime
from ap2serve.bundle.stem import starting_from
from ap2zoo.errors import ModelError
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.symbols import Recorder
from ap2zoo.lowering.stem import cpu_session

_FLOAT16_PEAK = 65504 / 4  # leaves room for photos unlike those that were seen
_LEAST_WORK = 0.002  # a matrix with a smaller share of the multiply-adds, such as the last layer, stays
_LEAST_CONVOLVING = 0.2  # below this share convolutions stay too, as for a transformer's patches
_LEVELS = 64  # of a weight on either side of 0: without VNNI, the sum of two larger products saturates
_SPARED_SHARES = (0, 0.1, 0.25, 0.5)
_BETWEEN_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]
_CONTRIBUTED = helper.make_opsetid("com.microsoft", 1)  # onnxruntime's own ops


class ValueRange(NamedTuple):
    """Of one value of a graph, for each photo."""

    low: NDArray[np.float32]
    high: NDArray[np.float32]
    size: NDArray[np.float32]
    coarseness: NDArray[np.float32]  # its range, in standard deviations of a usual channel
    means: NDArray[np.float32]  # of each channel


def value_ranges(model: ModelProto, images: Iterable[NDArray[np.float32]]) -> dict[str, ValueRange]:
    probe = shape_inference.infer_shapes(model)
    probe.graph.output.extend(
        v for v in probe.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT
    )
    session = cpu_session(probe)
    maps = {node.input[0] for node in probe.graph.node if node.op_type == "Conv"}
    names = [INPUT, *session.output_names]
    values = (zip(names, (image, *session.run({INPUT: image})), strict=True) for image in images)
    rows = [[_value_range(x, name in maps) for name, x in of_image] for of_image in values]
    columns = zip(names, zip(*rows, strict=True), strict=True)
    return {
        name: ValueRange(*(np.array(field, np.float32) for field in zip(*found, strict=True)))
        for name, found in columns
    }


def _value_range(x: NDArray[Any], is_map: bool) -> tuple[Any, ...]:
    by_channel = x.reshape(x.shape[1], -1).T if is_map else x.reshape(-1, *x.shape[-1:])
    low, high = x.min(initial=0), x.max(initial=0)
    usual = np.median(by_channel.std(0)) + 1e-3 * (high - low) + 1e-30
    return low, high, x.size, (high - low) / usual, by_channel.mean(0)


def in_float16(model: ModelProto, seen: dict[str, ValueRange]) -> Iterator[ModelProto]:
    import_onnxruntime()
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

    if (peak := max(max(-one.low.min(), one.high.max()) for one in seen.values())) > _FLOAT16_PEAK:
        raise ModelError(
            f"Values in this model reach {peak:.3g}, and float16 overflows at 65,504. Leave --precision out."
        )
    blocked = [*DEFAULT_OP_BLOCK_LIST, *(function.name for function in model.functions)]
    half = convert_float_to_float16(model, keep_io_types=True, op_block_list=blocked)
    # The weights file holds the float32 weights too.
    names = {
        t.name: f"{t.name}/float16" for t in half.graph.initializer if t.data_type == TensorProto.FLOAT16
    }
    for tensor in half.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in half.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    yield _in_order(half)


def in_int8(model: ModelProto, seen: dict[str, ValueRange]) -> Iterator[ModelProto]:
    """Fastest first: each spares more of the layers whose inputs 8 bits would hold most coarsely."""
    import_onnxruntime()
    model = shape_inference.infer_shapes(model)
    shapes, work = {tensor.name: tensor.dims for tensor in model.graph.initializer}, {}
    for index, node in enumerate(model.graph.node):
        node.name = f"stem/{index}"
        if _is_layer(node, shapes) and {node.input[0], node.output[0]} <= seen.keys():
            shape = shapes[node.input[1]]
            outputs = shape[0 if _has_outputs_first(node) else 1]
            work[node.name] = seen[node.output[0]].size[0] * np.prod(shape) / outputs
    layers, total = [node for node in model.graph.node if node.name in work], sum(work.values())
    convolutions = [node for node in layers if node.op_type == "Conv"]
    chosen = [node for node in layers if node.op_type != "Conv" and work[node.name] > _LEAST_WORK * total]
    if sum(work[node.name] for node in convolutions) > _LEAST_CONVOLVING * total:
        chosen += convolutions
    if not chosen:
        raise ModelError("No layer before this model's first noise can run in int8. Leave --precision out.")
    ranked = [node.name for node in sorted(chosen, key=lambda node: -seen[node.input[0]].coarseness.mean())]
    for spared in sorted({round(share * len(ranked)) for share in _SPARED_SHARES}):
        lowered = copy.deepcopy(model)
        for node in (node for node in lowered.graph.node if node.name in ranked[spared:]):
            _correct_bias(lowered.graph, node, seen[node.input[0]].means.mean(0))
        lowered = _with_int8_convolutions(lowered, ranked[spared:], seen)
        for node in [n for n in lowered.graph.node if n.name in ranked[spared:] and n.op_type != "Conv"]:
            _multiply_by_rows(lowered, node)
        yield _in_order(lowered)


def _is_layer(node: NodeProto, shapes: dict[str, Any]) -> bool:
    given = _attributes(node) if node.op_type == "Gemm" else {}
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    rank = {"Conv": 4, "Gemm": 2, "MatMul": 2}.get(node.op_type)
    return bool(rank and is_plain and len(shapes.get(node.input[1], ())) == rank)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _has_outputs_first(node: NodeProto) -> bool:
    return bool(node.op_type == "Conv" or _attributes(node).get("transB"))


def _constant(graph: GraphProto, name: str) -> NDArray[np.float32] | None:
    return next((numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name), None)


def _levels(graph: GraphProto, node: NodeProto) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """A layer's weights as (outputs, inputs, places), in steps of their output's own size, and those steps."""
    weight = np.asarray(_constant(graph, node.input[1]))
    weight = weight if _has_outputs_first(node) else weight.T
    weight = weight.reshape(*weight.shape[:2], -1)
    steps = np.abs(weight).max((1, 2), keepdims=True).clip(1e-30) / _LEVELS
    return weight / steps, steps


def _correct_bias(graph: GraphProto, node: NodeProto, means: NDArray[np.float32]) -> None:
    """Takes back the shift that rounding the weights gives the mean of each output. It is most of their error."""
    levels, steps = _levels(graph, node)
    errors = ((levels.round() - levels) * steps).sum(2)
    by_group = means.reshape(-1, errors.shape[1])
    shifts = (errors * by_group.repeat(len(errors) // len(by_group), 0)).sum(1)
    bias = _constant(graph, node.input[2]) if any(node.input[2:]) else np.zeros_like(shifts)
    if bias is not None:
        node.input[2:] = [f"{node.name}/bias"]
        graph.initializer.append(numpy_helper.from_array(bias - shifts, node.input[2]))


def _with_int8_convolutions(
    model: ModelProto, names: Collection[str], seen: dict[str, ValueRange]
) -> ModelProto:
    """Each value has one fixed range. What follows a convolution stays in integers as far as it can."""
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData

    nodes, integers = [], set[str]()
    for node in model.graph.node:
        inputs = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in _BETWEEN_CONVOLUTIONS and (
            node.name in names if node.op_type == "Conv" else integers.issuperset(inputs)
        ):
            nodes.append(node.name)
            integers.update([node.input[0], *node.output])
    if not nodes:
        return model
    ranges = TensorsData(
        CalibrationMethod.MinMax, {name: (e.low.min(), e.high.max()) for name, e in seen.items()}
    )
    kinds = QuantType.QInt8, QuantType.QUInt8  # of the weights, and of the values
    # It logs to the root logger, which would otherwise get a handler and repeat all of our lines.
    logging.root.addHandler(silent := logging.NullHandler())
    try:
        quantizer = QDQQuantizer(model, True, True, *kinds, ranges, nodes, [], _BETWEEN_CONVOLUTIONS, {})
        return quantizer.quantize_model()  # type: ignore[no-any-return]
    finally:
        logging.root.removeHandler(silent)


def _multiply_by_rows(model: ModelProto, node: NodeProto) -> None:
    """Each row, such as a token, is scaled to its own largest value.

    A transformer's outliers rule out fixed ranges, and onnxruntime's dynamic ones span the whole batch.
    """
    (levels, steps), x, new = _levels(model.graph, node), node.input[0], Recorder(f"{node.name}/")
    matrix, zero = (
        torch.tensor(levels[..., 0].T.round(), dtype=torch.int8),
        torch.tensor(128, dtype=torch.uint8),
    )
    unit = new.op("Add", new.op("ReduceMax", new.op("Abs", x), [-1]), 1e-20)
    rows = new.op("QuantizeLinear", new.op("Div", x, unit), 1 / 127, zero)
    product = new.op("MatMulIntegerToFloat", rows, matrix, 1 / 127, torch.tensor(steps.ravel()), zero)
    new.nodes[-1].domain = _CONTRIBUTED.domain
    node.CopyFrom(helper.make_node("Add", [new.op("Mul", product, unit), node.input[2]], node.output))
    model.graph.node.extend(new.nodes)
    model.graph.initializer.extend(new.constants.values())
    if _CONTRIBUTED not in model.opset_import:
        model.opset_import.append(_CONTRIBUTED)


def _in_order(model: ModelProto) -> ModelProto:
    from onnxruntime.quantization.onnx_model import ONNXModel

    ONNXModel(model).topological_sort()
    return starting_from([], model)
