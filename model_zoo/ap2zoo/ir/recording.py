"""Records a function of tensors as a program, which `rules.programs` runs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ap2zoo.ops.programs import PRIMITIVES, Program

_EXAMPLE_BATCH = 2


class NoPrimitiveError(Exception):
    """Its arguments are the ops that programs cannot call."""


def op_name(call: fx.Node) -> str:
    """ATen's name, the same for every overload and for the in-place form."""
    return str(getattr(call.target, "__name__", call.target)).partition(".")[0].removesuffix("_")


def record(
    function: Callable[..., Sequence[Tensor]], shapes: Sequence[Sequence[int]], weights: dict[str, Tensor]
) -> Program:
    """`shapes` are those of one image's inputs. Whatever does not depend on them is added to `weights`."""
    examples = [torch.ones(_EXAMPLE_BATCH, *shape) for shape in shapes]
    with torch.no_grad():
        traced = make_fx(function, _decompositions())(*examples)
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    interpreter.run(*examples)
    numbers: dict[fx.Node, int] = {}
    calls: list[list[Any]] = []

    def reference(node: fx.Node) -> dict[str, Any]:
        if node in numbers:
            return {"value": numbers[node]}
        role = f"constant{len(weights)}"
        constant = interpreter.env[node].detach()
        weights[role] = (constant if constant.dtype == torch.bool else constant.float()).clone()
        return {"weight": role}

    def stored(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [stored(item) for item in argument]
        return reference(argument) if isinstance(argument, fx.Node) else argument

    *nodes, output = traced.graph.nodes
    for node in nodes:
        if node.op == "placeholder":
            numbers[node] = len(numbers)
        elif any(source in numbers for source in node.all_input_nodes):
            name = op_name(node)
            arguments = (node.args[0], interpreter.env[node].shape) if name == "view" else node.args
            keywords = {key: stored(value) for key, value in node.kwargs.items() if _is_plain(value)}
            calls.append([name, stored(arguments), keywords])
            numbers[node] = len(numbers)
    if unknown := sorted({name for name, _, _ in calls} - PRIMITIVES.keys()):
        raise NoPrimitiveError(*unknown)
    return {"calls": calls, "results": stored(output.args[0])}


def _is_plain(value: Any) -> bool:
    """Not a dtype, device or memory layout, none of which changes a float's value."""
    return isinstance(value, int | float | str | list | fx.Node)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()
