"""Rewrites the calls whose tensors have the batch as their second axis, since the rules need it first.

torch's transformer layers work on (tokens, batch, channels) by default, and timm's attention stacks its
queries, keys and values in front of the batch.
"""

from typing import Any

import torch
from torch import Tensor, fx

from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.capture import Capture
from ap2zoo.ir.converters import op_name

_TOKEN_BY_TOKEN = {"linear", "layer_norm", "dropout", "contiguous", "to"}
_ALONG_AN_AXIS = {"cat", "mean", "select", "slice", "sum", "unbind"}

_Twins = dict[fx.Node, fx.Node]  # for a tensor with the batch second, the same with the batch first


def with_batch_first(captured: Capture) -> Capture:
    """Changes the graph in place. Calls that cannot be rewritten still get the layout that they had."""
    graph, twins, output = captured.module.graph, _Twins(), captured.output
    batch = str(captured.input.meta["val"].shape[0])
    for call in [call for call in graph.nodes if call.op == "call_function"]:
        second = _rank(call) > 2 and str(call.meta["val"].shape[1]) == batch
        with graph.inserting_before(call):
            if (twin := _twin(call, twins, second)) is None:
                continue
            replacement = _turned(twin, call) if second else twin
        if second:
            twins[replacement] = twin
        output = replacement if call is output else output
        call.replace_all_uses_with(replacement)
        graph.erase_node(call)
    return captured._replace(output=output)


def _twin(call: fx.Node, twins: _Twins, second: bool) -> fx.Node | None:
    op, reads_twin = op_name(call), not twins.keys().isdisjoint(call.all_input_nodes)
    if op in ("permute", "transpose") and (second or reads_twin):
        source, order = call.all_input_nodes[0], _order(call)
        if reads_twin:
            source, order = twins[source], [_swapped(axis, len(order)) for axis in order]
        return _permuted(source, [order[1], order[0], *order[2:]] if second else order, call)
    alike = op in _TOKEN_BY_TOKEN or torch.Tag.pointwise in getattr(call.target, "tags", ())
    if not reads_twin or not (alike or op in _ALONG_AN_AXIS):
        return None
    rank, dim = max(map(_rank, call.all_input_nodes)), calls.arguments(call).get("dim")
    loses_first_axis = not alike and dim in (0, -rank, [0], [-rank])
    broadcasts_along_batch = op != "linear" and rank - 1 in map(_rank, call.all_input_nodes)
    if not (second or loses_first_axis) or broadcasts_along_batch:
        return None

    def turned(source: fx.Node) -> fx.Node:
        return twins.get(source) or (_turned(source, call) if _rank(source) == rank else source)

    args, kwargs = fx.node.map_arg((call.args, call.kwargs), turned)
    if not alike:
        axes = [_swapped(axis, rank) for axis in dim] if isinstance(dim, list) else _swapped(dim or 0, rank)
        args = (args[0], axes, *args[2:])
    result = call.meta["val"]
    return _added(call.target, args, kwargs, call, result.transpose(0, 1) if second else result)


def _rank(call: fx.Node) -> int:
    result = call.meta.get("val")
    return result.ndim if isinstance(result, Tensor) else 0


def _order(call: fx.Node) -> list[int]:
    given, order = calls.arguments(call), list(range(_rank(call)))
    if "dims" in given:
        return [order[axis] for axis in given["dims"]]
    order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
    return order


def _swapped(axis: int, rank: int) -> int:
    return [1, 0, *range(2, rank)][axis]


def _turned(source: fx.Node, like: fx.Node) -> fx.Node:
    return _permuted(source, [1, 0, *range(2, _rank(source))], like)


def _permuted(source: fx.Node, order: list[int], like: fx.Node) -> fx.Node:
    if order == sorted(order):
        return source
    return _added(
        torch.ops.aten.permute.default, (source, order), {}, like, source.meta["val"].permute(order)
    )


def _added(target: Any, args: Any, kwargs: Any, like: fx.Node, result: Any) -> fx.Node:
    call = like.graph.call_function(target, tuple(args), dict(kwargs))
    call.meta = like.meta | {"val": result}
    return call
