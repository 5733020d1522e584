"""Tensors that record what is done to them as ONNX nodes, so that one rule serves torch and export alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from ap2serve.bundle.op_definitions import DOMAIN, DOMAIN_VERSION, OPSET, functions
from ap2zoo.errors import ModelError
from ap2zoo.ir.translations import TRANSLATIONS
from ap2zoo.moments.base import FUSED_OPS

IR_VERSION = 10


class Symbol(Tensor):
    """Holds real values for a batch of one, which gives every result its shape."""

    recorder: "Recorder"
    label: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = (FUSED_OPS[func][1] if func in FUSED_OPS else func)(*args, **kwargs)
            results = result if isinstance(result, tuple) else (result,)
            if not results or not isinstance(results[0], Tensor):
                return result
            flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
            recorder = next(item.recorder for item in (*flat, *kwargs.values()) if isinstance(item, Symbol))
            if func in FUSED_OPS:
                labels = recorder.custom(FUSED_OPS[func][0], args, len(results), **kwargs)
            elif (name := func.__name__.strip("_")) in TRANSLATIONS and not _in_place(func):
                labels = [TRANSLATIONS[name](recorder, *args, **kwargs)]
            else:
                known = ", ".join(sorted(TRANSLATIONS))
                raise ModelError(
                    f"A rule calls {func.__name__}, which has no ONNX form. Rules may use: {known}."
                )
            symbols = tuple(map(recorder.symbol, labels, results))
            return symbols if isinstance(result, tuple) else symbols[0]


def _in_place(func: Any) -> bool:
    return bool(func.__name__.endswith("_") and not func.__name__.endswith("__"))


def _is_square(node: onnx.NodeProto) -> bool:
    return bool(node.op_type == "Mul" and node.input[0] == node.input[1])


class Recorder:
    """One ONNX graph in the making. Graphs with different prefixes name no value alike, and so can be joined."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.stored: dict[str, Tensor] = {}
        self.functions: dict[tuple[str, str], onnx.FunctionProto] = {}  # of an imported file's loop
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []

    def symbol(self, label: str, value: Tensor) -> Symbol:
        symbol = value.detach().as_subclass(Symbol)
        symbol.recorder, symbol.label = self, label
        return symbol

    def input(self, label: str, shape: Sequence[int | str], dtype: torch.dtype = torch.float32) -> Symbol:
        example = torch.zeros([1 if isinstance(size, str) else size for size in shape], dtype=dtype)
        element = helper.np_dtype_to_tensor_dtype(example.numpy().dtype)
        self._inputs.append(helper.make_tensor_value_info(label, element, list(shape)))
        return self.symbol(label, example)

    def store(self, key: str, value: Tensor) -> Symbol:
        """A tensor that goes in the bundle's weights file, once for all graphs."""
        self.stored[key] = value.detach().contiguous()
        return self.symbol(key, value)

    def label(self, value: Any) -> str:
        """Numbers become float32 constants, and lists int64 ones. A string is already a label."""
        if isinstance(value, Symbol):
            return value.label
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Tensor):
            array = value.detach().numpy()
        else:
            with np.errstate(over="ignore"):  # as in torch; the check of the outputs refuses what it spoils
                array = np.array(value, np.int64 if isinstance(value, list | tuple) else np.float32)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"{self._prefix}c{len(self.constants)}")
        return self.constants[key].name

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self._node(op_type, inputs, 1, None, attributes)[0]

    def custom(self, op_type: str, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> list[str]:
        return self._node(op_type, inputs, outputs, DOMAIN, attributes)

    def _node(
        self, op_type: str, inputs: Sequence[Any], count: int, domain: str | None, attributes: dict[str, Any]
    ) -> list[str]:
        outputs = [f"{self._prefix}{op_type}_{len(self.nodes)}_{index}" for index in range(count)]
        labels = [self.label(value) for value in inputs]
        last = self.nodes[-1] if self.nodes else None
        if op_type == "ReduceSum" and last and _is_square(last) and last.output[0] == labels[0]:
            op_type, labels[0] = "ReduceSumSquare", last.input[0]
        while labels and not labels[-1]:
            labels.pop()
        self.nodes.append(helper.make_node(op_type, labels, outputs, domain=domain, **attributes))
        return outputs

    def finish(self, name: str, outputs: dict[str, Tensor], batch: str = "images") -> onnx.ModelProto:
        """The model, without whatever the outputs do not need."""
        copies = [helper.make_node("Identity", [self.label(value)], [out]) for out, value in outputs.items()]
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes + copies):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        initializers = [tensor for tensor in self.constants.values() if tensor.name in needed]
        self.stored = {key: value for key, value in self.stored.items() if key in needed}
        initializers += [numpy_helper.from_array(value.numpy(), key) for key, value in self.stored.items()]
        results = [
            helper.make_tensor_value_info(out, onnx.TensorProto.FLOAT, [batch, *value.shape[1:]])
            for out, value in outputs.items()
        ]
        graph = helper.make_graph(_fuse_dropout(nodes[::-1]), name, self._inputs, results, initializers)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
        imported = [
            self.functions[key] for key in self.functions.keys() & {(n.domain, n.op_type) for n in nodes}
        ]
        opsets += [helper.make_opsetid(function.domain, 1) for function in imported]
        return helper.make_model(
            graph,
            opset_imports=opsets,
            functions=_definitions(nodes) + imported,
            ir_version=IR_VERSION,
            producer_name="ap2serve",
        )


def _definitions(nodes: Sequence[onnx.NodeProto]) -> list[onnx.FunctionProto]:
    """The functions that the nodes call, directly or through each other."""
    by_name = {function.name: function for function in functions()}
    used: set[str] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node.domain == DOMAIN and node.op_type not in used:
            used.add(node.op_type)
            waiting += by_name[node.op_type].node
    return [function for name, function in by_name.items() if name in used]


def _fuse_dropout(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """A Relu takes over the Dropout that alone reads its variance."""
    absorbed = set()
    for relu in (node for node in nodes if (node.domain, node.op_type) == (DOMAIN, "Relu")):
        readers = [node for node in nodes if relu.output[1] in node.input]
        rate = 0.0
        if [(node.domain, node.op_type, node.input) for node in readers] == [
            (DOMAIN, "Dropout", relu.output)
        ]:
            rate, relu.output[1] = readers[0].attribute[0].f, readers[0].output[0]
            absorbed.add(id(readers[0]))
        relu.attribute.append(helper.make_attribute("dropout", rate))
    return [node for node in nodes if id(node) not in absorbed]
