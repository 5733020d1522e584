"""Replaces all that comes before the noise by one opaque node, exported by `torch.onnx`."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import fx

from ap2serve.bundle.op_definitions import OPSET
from ap2zoo.errors import ModelError, first_line
from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.capture import EXAMPLE_BATCH, Capture
from ap2zoo.ir.network import Network, Node
from ap2zoo.ops.opaque import STEM, opaque_network, take_weights


def with_opaque_stem(
    network: Network, captured: Capture, stem: Sequence[fx.Node], outputs: Mapping[str, fx.Node]
) -> Network:
    """`outputs` are the calls of `stem` that the rest reads, by node name. They leave it side by side in a row."""
    shapes = {name: calls.image_shape(call, captured) or () for name, call in outputs.items()}
    model = _exported(_as_module(captured, stem, list(outputs.values())), network.input_shape)
    weights, row = take_weights(model.graph), (sum(map(math.prod, shapes.values())),)
    sizes = map(calls.values_per_image, stem)
    opaque = opaque_network(ir.to_proto(model), weights, network.input_shape, row, sizes)
    nodes = list(opaque.nodes)
    start = 0
    for name, shape in shapes.items():
        span = {"axis": 1, "start": start, "stop": start + math.prod(shape), "step": 1}
        if len(shapes) > 1:
            nodes.append(Node(f"{STEM}/{name}", "slice", (STEM,), (math.prod(shape),), span))
        nodes.append(Node(name, "reshape", (nodes[-1].name,), shape))
        start += math.prod(shape)
    rest = [node for node in network.nodes if node.name not in outputs]
    stored = network.weights | opaque.weights
    return replace(network, nodes=(*nodes, *rest), weights=stored).ending_at(network.output.name)


def _as_module(captured: Capture, stem: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {captured.input: graph.placeholder("images")}
    attributes: dict[str, object] = {}
    for call in stem:
        if call in captured.stored:
            attributes[call.name], copies[call] = captured.stored[call][1], graph.get_attr(call.name)
        elif call is not captured.input:
            if call.op == "get_attr":
                attributes[str(call.target)] = getattr(captured.module, str(call.target))
            copies[call] = graph.node_copy(call, copies.__getitem__)
            copies[call].meta = {}
    floats = (graph.call_method("float", (copies[call],)) for call in outputs)  # some may be indicators
    rows = [graph.call_function(torch.flatten, (values, 1)) for values in floats]
    graph.output(graph.call_function(torch.cat, (rows, 1)))
    return fx.GraphModule(attributes, graph).eval()


def _exported(module: fx.GraphModule, input_shape: Sequence[int]) -> ir.Model:
    example, batch = torch.zeros(EXAMPLE_BATCH, *input_shape), ({0: torch.export.Dim.DYNAMIC},)
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                module, (example,), dynamic_shapes=batch, opset_version=OPSET, verbose=False
            )
        assert program is not None
        model = program.model
    except Exception as error:  # the exporter's errors share no base class
        cause: BaseException = error
        while isinstance(cause.__cause__, Exception) and cause.__cause__.__class__.__module__.startswith(
            "torch"
        ):
            cause = cause.__cause__
        raise ModelError(
            f"torch.onnx cannot export the layers before the first dropout: {first_line(cause)}"
        ) from error
    if any(True for _ in model.graph.subgraphs()) or model.functions or model.opset_imports[""] != OPSET:
        raise ModelError(f"The layers before the first dropout do not export as plain ONNX of opset {OPSET}.")
    return ClearMetadataAndDocStringPass()(model).model  # the exporter's notes hold paths of the user's files


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on packages that are not installed and on its own deprecations."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
