"""A stem's graph in float16 or int8. Its input and its outputs stay in float32."""

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from ap2serve.backend.devices import import_onnxruntime
from ap2serve.bundle.stem import starting_from
from ap2zoo.errors import ModelError
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.symbols import Recorder
from ap2zoo.lowering.stem import cpu_session

_FLOAT16_PEAK = 65504 / 4  # leaves room for photos unlike those that were seen
_LEAST_WORK = 0.002  # a matrix with a smaller share of the multiply-adds, such as the last layer, stays
_LEAST_CONVOLVING = 0.2  # below this share convolutions stay too, as for a transformer's patches
_SPARED_SHARES = (0, 0.1, 0.25, 0.5)
_BETWEEN_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]
_CONTRIBUTED = helper.make_opsetid("com.microsoft", 1)  # onnxruntime's own ops


class ValueRange(NamedTuple):
    """Of one value of a graph, for each photo."""

    low: NDArray[np.float32]
    high: NDArray[np.float32]
    size: NDArray[np.float32]
    coarseness: NDArray[np.float32]  # its range, in standard deviations of a usual channel


def value_ranges(model: ModelProto, images: Iterable[NDArray[np.float32]]) -> dict[str, ValueRange]:
    probe = shape_inference.infer_shapes(model)
    probe.graph.output.extend(
        v for v in probe.graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT
    )
    session = cpu_session(probe)
    rows = [[_value_range(x) for x in (image, *session.run({INPUT: image}))] for image in images]
    columns = np.array(rows, np.float32).transpose(1, 2, 0)
    return {
        name: ValueRange(*column)
        for name, column in zip([INPUT, *session.output_names], columns, strict=True)
    }


def _value_range(x: NDArray[Any]) -> tuple[float, ...]:
    by_channel = x.reshape(x.shape[1], -1).T if x.ndim == 4 and len(x) == 1 else x.reshape(-1, *x.shape[-1:])
    low, high = x.min(initial=0), x.max(initial=0)
    return low, high, x.size, (high - low) / (np.median(by_channel.std(0)) + 1e-3 * (high - low) + 1e-30)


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
    """Fastest first: each spares more of the layers whose inputs 8 bits would hold most coarsely.

    Weights keep to 7 bits, since without VNNI larger products saturate.
    """
    import_onnxruntime()
    model = shape_inference.infer_shapes(model)
    shapes, work = {tensor.name: tensor.dims for tensor in model.graph.initializer}, {}
    for index, node in enumerate(model.graph.node):
        node.name = f"stem/{index}"
        if _is_layer(node) and len(shape := shapes.get(node.input[1], ())) in (2, 4):
            outputs = shape[0 if node.op_type == "Conv" or _attributes(node).get("transB") else 1]
            work[node.name] = seen[node.output[0]].size[0] * np.prod(shape) / outputs
    layers, total = [node for node in model.graph.node if node.name in work], sum(work.values())
    convolutions = [node for node in layers if node.op_type == "Conv"]
    chosen = [node for node in layers if node.op_type != "Conv" and work[node.name] > _LEAST_WORK * total]
    if sum(work[node.name] for node in convolutions) > _LEAST_CONVOLVING * total:
        chosen += convolutions
    ranked = [node.name for node in sorted(chosen, key=lambda node: -seen[node.input[0]].coarseness.mean())]
    for spared in sorted({round(share * len(ranked)) for share in _SPARED_SHARES}):
        convolved = _with_int8_convolutions(copy.deepcopy(model), ranked[spared:], seen)
        yield _in_order(_with_int8_matrices(convolved, ranked[spared:]))


def _is_layer(node: NodeProto) -> bool:
    given = _attributes(node) if node.op_type == "Gemm" else {}
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    return node.op_type in ("Conv", "Gemm", "MatMul") and is_plain


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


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
    quantizer = QDQQuantizer(model, True, True, *kinds, ranges, nodes, [], _BETWEEN_CONVOLUTIONS, {})
    return quantizer.quantize_model()  # type: ignore[no-any-return]


def _with_int8_matrices(model: ModelProto, names: Collection[str]) -> ModelProto:
    """Each row, such as a token, is scaled to its own largest value.

    A transformer's outliers rule out fixed ranges, and onnxruntime's dynamic ones span the whole batch.
    """
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.name in names and node.op_type != "Conv"]:
        matrix = numpy_helper.to_array(weights[node.input[1]])
        matrix = torch.tensor(matrix.T if _attributes(node).get("transB") else matrix)
        steps, x = matrix.abs().amax(0).clamp_min(1e-30) / 63, node.input[0]
        integers, zero = (matrix / steps).round().to(torch.int8), torch.tensor(128, dtype=torch.uint8)
        new = Recorder(f"{node.name}/")
        unit = new.op("Add", new.op("ReduceMax", new.op("Abs", x), [-1]), 1e-20)
        rows = new.op("QuantizeLinear", new.op("Div", x, unit), 1 / 127, zero)
        product = new.op("MatMulIntegerToFloat", rows, integers, 1 / 127, steps, zero)
        new.nodes[-1].domain = _CONTRIBUTED.domain
        product = new.op("Mul", product, unit)
        for bias in filter(None, node.input[2:]):
            new.op("Add", product, bias)
        new.nodes[-1].output[0] = node.output[0]
        graph.node.remove(node)
        graph.node.extend(new.nodes)
        graph.initializer.extend(new.constants.values())
    if _CONTRIBUTED not in model.opset_import:
        model.opset_import.append(_CONTRIBUTED)
    return model


def _in_order(model: ModelProto) -> ModelProto:
    from onnxruntime.quantization.onnx_model import ONNXModel

    ONNXModel(model).topological_sort()
    return starting_from([], model)
