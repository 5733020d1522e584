"""Facts about the calls of a captured model."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ap2zoo.frontends.pytorch.capture import EXAMPLE_BATCH, Capture
from ap2zoo.ir.converters import Shape, op_name

_SOURCE_LINE = re.compile(r'File "(.+)", line (\d+)')


def arguments(call: fx.Node) -> dict[str, Any]:
    """By ATen's names, with `input` for `self`."""
    schema = call.target._schema.arguments  # type: ignore[union-attr]
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip(given, call.args, strict=False)) | call.kwargs
    return {"input" if name == "self" else name: value for name, value in given.items()}


def image_shape(call: fx.Node, captured: Capture) -> Shape | None:
    """None unless the result is float32 or an indicator, with one row for each image."""
    shape = row_shape(call, captured)
    return shape if shape and (call.meta["val"].dtype == torch.float32 or _is_indicator(call)) else None


def row_shape(call: fx.Node, captured: Capture) -> Shape | None:
    """None unless the result has one row for each image."""
    result = call.meta.get("val")
    if not isinstance(result, Tensor) or result.ndim < 2:
        return None
    batch, *rest = result.shape
    same_batch = str(batch) == str(captured.input.meta["val"].shape[0])
    return tuple(map(int, rest)) if same_batch and all(str(size).isdigit() for size in rest) else None


def _is_indicator(call: fx.Node) -> bool:
    """Ones and zeros, which are the same in any type."""
    if op_name(call) in ("permute", "transpose", "flatten", "view", "reshape"):
        return _is_indicator(call.all_input_nodes[0])
    return op_name(call) in ("gt", "ge", "lt", "le", "one_hot")


def values_per_image(call: fx.Node) -> int:
    """0 for a result that does not grow with the batch."""
    result = call.meta.get("val")
    size = result.numel() if isinstance(result, Tensor) else 0
    return size.node.hint // EXAMPLE_BATCH if isinstance(size, torch.SymInt) and size.node.hint else 0


def is_random(call: fx.Node) -> bool:
    if call.op == "get_attr":  # the body of a block, such as autocast's
        body = getattr(call.graph.owning_module, str(call.target), None)
        return isinstance(body, fx.GraphModule) and any(map(is_random, body.graph.nodes))
    if torch.Tag.nondeterministic_seeded not in getattr(call.target, "tags", ()):
        return False
    given = arguments(call)
    switches = ("train", "training", "dropout_p", "dropout", *(["p"] if "dropout" in op_name(call) else []))
    return all(given.get(name, True) not in (0, False) for name in switches)


def noisy_calls(calls: Iterable[fx.Node], also: fx.Node | None = None) -> set[fx.Node]:
    """The random calls, `also`, and all that depends on them."""
    noisy: set[fx.Node] = set()
    for call in calls:
        if is_random(call) or call is also or noisy.intersection(call.all_input_nodes):
            noisy.add(call)
    return noisy


def ancestors(calls: Iterable[fx.Node]) -> set[fx.Node]:
    """The calls themselves included."""
    found, waiting = set(), list(calls)
    while waiting:
        call = waiting.pop()
        if call not in found:
            found.add(call)
            waiting += call.all_input_nodes
    return found


def hidden_writes(graph: fx.Graph, needed: set[fx.Node]) -> set[fx.Node]:
    """In-place calls whose effect reaches a needed call through another view, and so by no edge of the graph."""
    position = {call: index for index, call in enumerate(graph.nodes)}
    views: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)
    found = set()
    for call in graph.nodes:
        if not isinstance(result := call.meta.get("val"), Tensor):
            continue
        earlier = views[StorageWeakRef(result.untyped_storage())]
        if getattr(getattr(call.target, "_schema", None), "is_mutable", False):
            readers = (user for view in earlier for user in view.users if user in needed)
            if any(position[user] > position[call] and op_name(user) != "sym_size" for user in readers):
                found.add(call)
        earlier.append(call)
    return found


def modules_of(call: fx.Node) -> dict[str, str]:
    """The paths of the modules that the call runs in, outermost first, by a key that differs with each run."""
    return {key: path for key, (path, _) in (call.meta.get("nn_module_stack") or {}).items()}


def module_path(call: fx.Node) -> str:
    return next(reversed(modules_of(call).values()), "")


def place(call: fx.Node, captured: Capture) -> str:
    """Such as `layer3.0.act (Mish)`, with the line of source where the module is not one of torch's."""
    path = module_path(call)
    kind = type(captured.model.get_submodule(path))
    lines = _SOURCE_LINE.findall(call.meta.get("stack_trace") or "")
    where = (
        f", {Path(lines[-1][0]).name}:{lines[-1][1]}"
        if lines and not kind.__module__.startswith("torch.")
        else ""
    )
    return f"{path or 'the model'} ({kind.__name__}{where})"


def last_layer(calls: Iterable[fx.Node]) -> fx.Node | None:
    """The last linear layer or convolution among calls that are in running order."""
    layers = [call for call in calls if op_name(call) in ("linear", "conv2d", "matmul")]
    return layers[-1] if layers else None


def head_dropout_rate(captured: Capture) -> float | None:
    """Of the dropout that the last layer reads, if there is one."""
    needed = ancestors([captured.output])
    call = last_layer(call for call in captured.module.graph.nodes if call in needed)
    while call is not None:
        call = call.all_input_nodes[0]
        if op_name(call) == "dropout" and is_random(call):
            return float(arguments(call)["p"])
        if op_name(call) not in ("flatten", "view", "reshape", "squeeze", "contiguous", "clone"):
            break
    return None
