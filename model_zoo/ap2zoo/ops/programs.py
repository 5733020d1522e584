"""Nodes that carry their own formulas: users' rules, and activations that a model spells out op by op.

A program is a list of calls of the primitives below, kept as JSON. So a bundle can be recalibrated without
the code that the formula came from, and reading a bundle runs no code of its author's.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ap2zoo.errors import ModelError
from ap2zoo.ir.converters import UnsupportedError, op_name
from ap2zoo.ir.op import OPS, Layer, Op
from ap2zoo.moments.activations import integrate
from ap2zoo.moments.base import Moments, sliced

# {"calls": [[primitive, arguments, keywords], ...], "results": [...]}. An argument {"value": i} is input or
# result number i, and {"weight": role} one of the node's weights.
Program = dict[str, Any]

_EXAMPLE_BATCH = 2


def _times(value: Any, factor: float) -> Any:
    return value if factor == 1 else value * factor


_UNARY = "abs neg exp log sqrt rsqrt reciprocal erf sin cos tanh sigmoid relu sign logical_not"
_BINARY = "maximum minimum logical_and logical_or"

# By ATen name, with ATen's arguments.
PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in f"{_UNARY} {_BINARY} where clamp sum mean amax amin".split()},
    **{name: getattr(operator, name) for name in ("mul", "gt", "ge", "lt", "le", "eq")},
    **dict.fromkeys(("clone", "alias", "detach", "lift_fresh_copy"), lambda x, **_: x),
    "add": lambda x, y, alpha=1: x + _times(y, alpha),
    "sub": lambda x, y, alpha=1: x - _times(y, alpha),
    "div": operator.truediv,
    "pow": lambda x, power: (
        x.square() if isinstance(power, int | float) and power == 2 else torch.pow(x, power)
    ),
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: x.exp() - 1,
    "bitwise_and": torch.logical_and,
    "bitwise_or": torch.logical_or,
    "bitwise_not": torch.logical_not,
    "hardtanh": lambda x, low=-1.0, high=1.0: x.clamp(low, high),
    "leaky_relu": lambda x, slope=0.01: torch.nn.functional.leaky_relu(x, slope),
    "gelu": torch.nn.functional.gelu,
    "elu": lambda x, alpha=1, scale=1, input_scale=1: _times(
        torch.where(x > 0, x, (_times(x, input_scale).clamp_max(0).exp() - 1) * alpha), scale
    ),
    "copy": lambda _, source: source,
    "_to_copy": lambda x, **_: x if x.is_floating_point() else x.float(),
    "full_like": lambda x, value, **_: torch.zeros_like(x) + value,
    "view": lambda x, shape: x.reshape(-1, *shape[1:]),
    "permute": lambda x, order: x.permute(*(axis % x.ndim for axis in order)),
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "cat": lambda parts, dim=0: torch.cat(parts, dim),
    "slice": sliced,
}


def run_program(program: Program, weights: Mapping[str, Tensor], *inputs: Tensor) -> list[Tensor]:
    values = list(inputs)

    def look_up(argument: Any) -> Any:
        if isinstance(argument, dict):
            return values[argument["value"]] if "value" in argument else weights[argument["weight"]]
        return [look_up(item) for item in argument] if isinstance(argument, list) else argument

    for name, arguments, keywords in program["calls"]:
        if name not in PRIMITIVES:
            raise ModelError(f"A layer's formula calls {name}, which this release lacks. Upgrade ap2serve.")
        values.append(
            PRIMITIVES[name](*look_up(arguments), **{key: look_up(v) for key, v in keywords.items()})
        )
    return list(look_up(program["results"]))


def _plain(layer: Layer, x: Tensor) -> Tensor:
    return run_program(layer.attributes["plain"], layer.weights, x)[0]


def _moments(layer: Layer, x: Moments) -> Moments:
    """With no program for the moments, the layer treats each unit alone and is integrated."""
    if layer.attributes["moments"] is None:
        return integrate(lambda values: _plain(layer, values), x)
    mean, variance = run_program(layer.attributes["moments"], layer.weights, x.mean, x.variance_or_zero())
    variance = variance.clamp_min(0)
    return x.with_values(mean, variance) if mean.shape == x.mean.shape else Moments(mean, variance)


# A formula's constants are no parameters.
OPS["program"] = Op(plain=_plain, moments=_moments, steps=False, trainable=False)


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
        raise UnsupportedError(f"it or its rule uses {', '.join(unknown)}, which rules cannot")
    return {"calls": calls, "results": stored(output.args[0])}


def _is_plain(value: Any) -> bool:
    """Not a dtype, device or memory layout, none of which changes a float's value."""
    return isinstance(value, int | float | str | list | fx.Node)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()
