"""Turns the calls of a captured model into nodes, one by one."""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from torch import Tensor, fx

from ap2zoo.frontends.pytorch import calls
from ap2zoo.frontends.pytorch.capture import Capture
from ap2zoo.frontends.pytorch.user_rules import USER_RULES, ruled_class, user_step
from ap2zoo.ir.converters import (
    CONVERTERS,
    BatchSize,
    Shape,
    Step,
    UnsupportedError,
    Value,
    Weight,
    convert,
    op_name,
)
from ap2zoo.ir.network import INPUT, Node
from ap2zoo.ops import noise

_NOT_A_BATCH = "its result is not float32 with one row for each image"


class Unconverted:
    """The result of a refused call, where it cannot even stand as a `Value`."""


class Conversion:
    """A refused call does not end it, so that all of them can be reported at once."""

    def __init__(self, captured: Capture, needed: list[fx.Node], hidden_writes: set[fx.Node]) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, Tensor] = {}
        self.refusals: dict[fx.Node, str] = {}
        self.values: dict[fx.Node, Any] = {call: Weight(*stored) for call, stored in captured.stored.items()}
        self.values[captured.input] = Value(INPUT, calls.image_shape(captured.input, captured) or ())
        self._captured, self._needed, self._hidden_writes = captured, needed, hidden_writes
        self._names = {INPUT}
        for call in needed:
            if call.op != "placeholder":
                self.values[call] = self._convert(call)

    def _convert(self, call: fx.Node) -> Any:
        shape = calls.image_shape(call, self._captured)
        name = calls.module_path(call) or op_name(call)
        try:
            if call in self._hidden_writes:
                raise UnsupportedError("in place, on a tensor that is also read through another view")
            result = self._result(call, shape)
            if isinstance(result, Step | Value) and shape is None:
                raise UnsupportedError(_NOT_A_BATCH)
        except UnsupportedError as error:
            self.refusals[call] = ", ".join([op_name(call), *error.args])
            result = Unconverted()
        if isinstance(result, Unconverted) and shape is not None:
            return Value(self.unused(name), shape)
        return self._add(name, replace(result, shape=shape or ())) if isinstance(result, Step) else result

    def _result(self, call: fx.Node, shape: Shape | None) -> Any:
        op, inputs = op_name(call), [self.values[source] for source in call.all_input_nodes]
        if call.op == "get_attr":
            return Unconverted()
        if not isinstance(call.meta.get("val"), Tensor | list | tuple) and op not in (
            "item",
            "_local_scalar_dense",
        ):
            return BatchSize()
        if not calls.is_random(call) and all(isinstance(value, Weight) for value in inputs):
            return self._constant(call)
        if op in ("expand", "repeat") and [type(value) for value in inputs] == [Weight, BatchSize]:
            return self._for_each_image(call, inputs[0], shape)
        if ruled := self._ruled_module(call, shape):
            return ruled
        if call.target is operator.getitem:
            return self._item(inputs[0], call.args[1])
        drawn = [source for source in call.all_input_nodes if isinstance(self.values[source], noise.Draw)]
        if not (drawn or op in CONVERTERS or op in USER_RULES or op in noise.DRAWS):
            raise UnsupportedError
        if any(isinstance(value, Unconverted) for value in inputs):
            return Unconverted()
        given: dict[str, Any] = dict(fx.node.map_arg(calls.arguments(call), self.values.get))
        if drawn or op in noise.DRAWS:
            return self._noise(call, drawn, given, shape)
        if shape is None and isinstance(call.meta["val"], Tensor) and op != "argmax":
            raise UnsupportedError(
                "on a weight" if all(isinstance(value, Weight) for value in inputs) else _NOT_A_BATCH
            )
        if op in USER_RULES and not calls.is_random(call):
            return self._ruled_op(call, shape)
        if op not in CONVERTERS:
            raise UnsupportedError("noise cannot be given a rule")
        parts = call.meta["val"] if isinstance(call.meta["val"], list | tuple) else ()
        return convert(op, given, shape or [tuple(part.shape[1:]) for part in parts])

    def _constant(self, call: fx.Node) -> Any:
        """Weights computed from weights, as by weight norm or a frozen batch norm."""
        result = self._bound(call, None)(None)
        if isinstance(result, list | tuple):
            return [Weight(None, part) for part in result]
        return Weight(None, result) if isinstance(result, Tensor) else result

    def _for_each_image(self, call: fx.Node, weight: Weight, shape: Shape | None) -> Step | Weight:
        """A class token, or attention's mask. A mask stays a weight, which broadcasts over the batch."""
        result = call.meta["val"]
        if calls.row_shape(call, self._captured) is None:
            raise UnsupportedError(_NOT_A_BATCH)
        row = Weight(None, call.target(weight.tensor, [1, *call.args[1][1:]]).contiguous())  # type: ignore[operator,index,misc]
        if shape is None or not result.is_floating_point():
            return row
        zeros = Step("full", [Value(INPUT, ())], {"value": 0.0}, shape=shape)
        return Step("scale", [zeros], {}, {"offset": row})

    def _bound(self, call: fx.Node, free: fx.Node | None) -> Callable[[Any], Any]:
        """The call as a function of one of its inputs. All others are weights."""

        def run(x: Any) -> Any:
            def look_up(source: fx.Node) -> Any:
                return x if source is free else self.values[source].tensor.clone()

            args, kwargs = fx.node.map_arg((call.args, call.kwargs), look_up)
            return call.target(*args, **kwargs)  # type: ignore[operator]

        return run

    def _item(self, results: Any, index: Any) -> Any:
        if isinstance(results, Unconverted):
            return results
        if results[index] is None:
            raise UnsupportedError("the indices of a maximum")
        return results[index]

    def _noise(self, call: fx.Node, drawn: list[fx.Node], given: dict[str, Any], shape: Shape | None) -> Any:
        if any(len(set(source.users).intersection(self._needed)) > 1 for source in drawn):
            raise UnsupportedError("on random numbers that are used twice")
        op = op_name(call)
        result = noise.follow(op, given, shape or ()) if drawn else noise.draw(op, given, shape or ())
        sizes = tuple(int(size) if str(size).isdigit() else 1 for size in call.meta["val"].shape)
        return replace(result, sizes=sizes) if isinstance(result, noise.Draw) and not result.sizes else result

    def _ruled_op(self, call: fx.Node, shape: Shape | None) -> Step:
        source = self._only_image_input([call])
        return user_step(op_name(call), self._bound(call, source), self.values[source], shape or ())

    def _ruled_module(self, call: fx.Node, shape: Shape | None) -> Step | Unconverted | None:
        """Within a module that has a user's rule, the last call stands for all of them."""
        for key, path in calls.modules_of(call).items():
            module = self._captured.model.get_submodule(path)
            if kind := ruled_class(module):
                inside = [other for other in self._needed if key in calls.modules_of(other)]
                if call is not inside[-1]:
                    return Unconverted()
                read = (user for other in inside[:-1] for user in other.users if user in self._needed)
                if shape is None or any(map(calls.is_random, inside)) or not set(read) <= set(inside):
                    raise UnsupportedError("a module with a rule must draw no noise, and return one tensor")
                return user_step(kind, module, self.values[self._only_image_input(inside)], shape)
        return None

    def _only_image_input(self, inside: list[fx.Node]) -> fx.Node:
        outside = {source for call in inside for source in call.all_input_nodes}.difference(inside)
        sources = [source for source in outside if not isinstance(self.values[source], Weight | BatchSize)]
        if len(sources) != 1 or not isinstance(self.values[sources[0]], Value):
            raise UnsupportedError("a layer with a rule must take one tensor")
        return sources[0]

    def _add(self, name: str, step: Step) -> Value:
        inputs = [self._add(f"{name}.{x.op}", x) if isinstance(x, Step) else x for x in step.inputs]
        name, keys = self.unused(name), {}
        for role, weight in step.weights.items():
            if weight is not None:
                key, tensor = (weight.key, weight.tensor) if isinstance(weight, Weight) else (None, weight)
                keys[role] = key or f"{name}/{role}"
                self.weights[keys[role]] = tensor if step.op == "program" else tensor.float()
        self.nodes.append(
            Node(name, step.op, tuple(x.name for x in inputs), step.shape, step.attributes, keys)
        )
        return Value(name, step.shape, step.constant)

    def unused(self, name: str) -> str:
        candidates = (name if repeat == 1 else f"{name}#{repeat}" for repeat in count(1))
        chosen = next(candidate for candidate in candidates if candidate not in self._names)
        self._names.add(chosen)
        return chosen
