"""Traces a module with `torch.export` and converts its ops to nodes."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ap2zoo.errors import ModelError
from ap2zoo.graph.network import INPUT, Network, Node
from ap2zoo.tracing.converters import CONVERTERS, Step, UnsupportedError, Value, Weight


def trace(model: nn.Module, input_shape: Sequence[int]) -> Network:
    """The model's graph with dropout on and batch norm on its running statistics. The model is not changed."""
    program = _export(model, input_shape)
    stored = {**program.state_dict, **program.constants}
    converter = _Converter()
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, call in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.target is None:
            converter.values[call] = Value(INPUT, tuple(input_shape))
        else:
            converter.values[call] = Weight(spec.target, stored[spec.target].detach())
    for call in program.graph.nodes:
        if call.op == "call_function" and isinstance(call.meta.get("val"), Tensor | list | tuple):
            converter.convert(call)
    if converter.refusals:
        raise ModelError("\n".join(["These layers have no moment rule:", *converter.refusals]))
    network = Network(tuple(input_shape), tuple(converter.nodes), converter.weights)
    if not network.nodes or len(network.output.shape) != 1:
        raise ModelError("The model must return one tensor of logits, shaped (batch, classes).")
    return network


def _export(model: nn.Module, input_shape: Sequence[int]) -> torch.export.ExportedProgram:
    clone = copy.deepcopy(model).cpu().float().train()
    for module in clone.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    example = torch.zeros(2, *input_shape)
    try:
        return torch.export.export(clone, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:  # the model's own code runs here, and may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"The model cannot be traced on images shaped {tuple(input_shape)}: {cause}"
        ) from error


class _Converter:
    def __init__(self) -> None:
        self.values: dict[fx.Node, Value | Weight] = {}
        self.nodes: list[Node] = []
        self.weights: dict[str, Tensor] = {}
        self.refusals: list[str] = []

    def convert(self, call: fx.Node) -> None:
        op = str(getattr(call.target, "__name__", call.target)).partition(".")[0].removesuffix("_")
        path, _ = list((call.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
        name = self._unused(path or op)
        shape = tuple(getattr(call.meta["val"], "shape", (0,))[1:])
        try:
            if op not in CONVERTERS:
                raise UnsupportedError
            result = CONVERTERS[op](**self._arguments(call))
        except UnsupportedError as error:
            self.refusals.append(f"  {name} ({', '.join([op, *error.args])})")
            result = Value(name, shape)
        self.values[call] = self._add(name, result, shape) if isinstance(result, Step) else result

    def _arguments(self, call: fx.Node) -> dict[str, Any]:
        schema = call.target._schema.arguments  # type: ignore[union-attr]
        given = {argument.name: argument.default_value for argument in schema}
        given |= dict(zip(given, call.args, strict=False)) | call.kwargs
        named = {"input" if name == "self" else name: value for name, value in given.items()}
        return dict(fx.node.map_arg(named, self.values.get))  # type: ignore[arg-type]

    def _add(self, name: str, step: Step, shape: tuple[int, ...]) -> Value:
        keys = {}
        for role, weight in step.weights.items():
            if weight is not None:
                keys[role], tensor = weight if isinstance(weight, Weight) else (f"{name}.{role}", weight)
                self.weights[keys[role]] = tensor
        inputs = tuple(value.name for value in step.inputs)
        self.nodes.append(Node(name, step.op, inputs, shape, step.attributes, keys))
        return Value(name, shape)

    def _unused(self, name: str) -> str:
        taken = {INPUT, *(node.name for node in self.nodes)}
        candidates = (name if repeat == 1 else f"{name}#{repeat}" for repeat in range(1, len(taken) + 2))
        return next(candidate for candidate in candidates if candidate not in taken)
