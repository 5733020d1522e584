"""Several graphs as the branches of one, so that a CPU holds their matrices once.

onnxruntime repacks each matrix for speed, and shares the result within a session but not between sessions. A
transformer with dropout in every block would otherwise be held once for each method.
"""

import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from ap2serve.backend.load_check import inputs_of, made_up_feeds
from ap2serve.backend.ort import Feeds
from ap2serve.backend.sessions import Session

MIN_JOINED_WEIGHTS = 5_000_000


def is_worth_joining(model: ModelProto) -> bool:
    """Convolutions stay apart, since a branch cannot keep their blocked layout."""
    matrices = {node.input[1] for node in model.graph.node if node.op_type == "Gemm"}
    weights = sum(math.prod(tensor.dims) for tensor in model.graph.initializer if tensor.name in matrices)
    return weights >= MIN_JOINED_WEIGHTS and all(node.op_type != "Conv" for node in model.graph.node)


def as_branches(outlines: Mapping[str, ModelProto]) -> ModelProto:
    """Each graph runs if the input with its name is not zero. That name prefixes its inputs and outputs."""
    models = list(outlines.values())
    whole = helper.make_model(
        helper.make_graph([], "+".join(outlines), [], []),
        ir_version=models[0].ir_version,
        opset_imports=list({entry.domain: entry for m in models for entry in m.opset_import}.values()),
        functions=list({entry.name: entry for m in models for entry in m.functions}.values()),
    )
    stored = {tensor.name: tensor for m in models for tensor in m.graph.initializer if tensor.external_data}
    whole.graph.initializer.extend(stored.values())
    for name, model in outlines.items():
        _add_branch(whole, name, model)
    return whole


def _add_branch(whole: ModelProto, name: str, model: ModelProto) -> None:
    graph = model.graph
    handed = [helper.make_node("Identity", [f"{name}:{v.name}"], [v.name]) for v in inputs_of(model)]
    constants = [tensor for tensor in graph.initializer if not tensor.external_data]
    outputs = [helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None) for value in graph.output]
    idle = [helper.make_node("Identity", [name], [value.name]) for value in outputs]
    choice = helper.make_node(
        "If",
        [f"{name}?"],
        [f"{name}:{value.name}" for value in outputs],
        then_branch=helper.make_graph([*handed, *graph.node], name, [], outputs, constants),
        else_branch=helper.make_graph(idle, "idle", [], outputs),
    )
    whole.graph.node.extend([helper.make_node("Cast", [name], choice.input, to=TensorProto.BOOL), choice])
    whole.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]))
    whole.graph.input.extend(_prefixed(value, name) for value in inputs_of(model))
    whole.graph.output.extend(_prefixed(value, name) for value in outputs)


def _prefixed(value: ValueInfoProto, prefix: str) -> ValueInfoProto:
    return helper.make_value_info(f"{prefix}:{value.name}", value.type)


class Branch:
    """Runs one of the graphs of `whole`, whose outline came from `as_branches`, as if it were alone."""

    def __init__(self, whole: Session, outline: ModelProto, name: str) -> None:
        self._whole, self.kernels, self.tolerance_factor = whole, whole.kernels, whole.tolerance_factor
        self._prefix = prefix = f"{name}:"
        self.input_names = [n.removeprefix(prefix) for n in whole.input_names if n.startswith(prefix)]
        self.output_names = [n.removeprefix(prefix) for n in whole.output_names if n.startswith(prefix)]
        self._others = {key: value * 0 for key, value in made_up_feeds(outline, 1).items()}
        self._others[name] += 1

    def run(self, feeds: Feeds) -> list[NDArray[Any]]:
        own = {self._prefix + name: value for name, value in feeds.items()}
        return self._whole.run(self._others | own, [self._prefix + name for name in self.output_names])
