"""ONNX functions from formulas in Python, whose arithmetic is recorded as nodes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, helper, numpy_helper

_ATTRIBUTE_TYPES = {"Float": AttributeProto.FLOAT, "Int": AttributeProto.INT}


def _operators(op_type: str) -> tuple[Callable[["Value", Any], "Value"], Callable[["Value", Any], "Value"]]:
    """For a value on the left, and on the right."""
    return lambda value, other: _node(op_type, value, other), lambda value, other: _node(
        op_type, other, value
    )


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a function's body. Beside it, a float is a float32, and an int or a list of them is int64."""

    name: str
    body: list[NodeProto]

    __add__, __radd__ = _operators("Add")
    __sub__, __rsub__ = _operators("Sub")
    __mul__, __rmul__ = _operators("Mul")
    __truediv__, __rtruediv__ = _operators("Div")


class Float(Value):
    """An attribute of the function. It may be used as a scalar, or be handed to a node as an attribute."""


class Int(Value):
    """The same, for a whole number."""


class _Ops:
    """ONNX's operators, as in `op.Clip(x, 0.0, 1.0)`. Keywords are attributes."""

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return partial(_node, op_type)


op = _Ops()
Formula = Callable[..., Value | tuple[Value, ...]]


def as_function(name: str, formula: Formula, domain: str, opset: int) -> FunctionProto:
    """The formula's parameters are the inputs, and those that are a `Float` or an `Int` are the attributes."""
    body: list[NodeProto] = []
    given = {key: one.annotation(key, body) for key, one in inspect.signature(formula).parameters.items()}
    results = formula(**given)
    outputs = [value.name for value in (results if isinstance(results, tuple) else [results])]
    attributes = [key for key, value in given.items() if isinstance(value, Float | Int)]
    inputs = [key for key in given if key not in attributes]
    return helper.make_function(
        domain, name, inputs, outputs, body, [helper.make_opsetid("", opset)], attributes
    )


def _node(op_type: str, *inputs: Any, **attributes: Any) -> Value:
    body = next(one.body for one in inputs if isinstance(one, Value))
    return _append(body, op_type, [_name_of(one, body) for one in inputs], attributes)


def _name_of(given: Any, body: list[NodeProto]) -> str:
    if isinstance(given, Float | Int):
        return _append(body, "Constant", [], {f"value_{type(given).__name__.lower()}": given}).name
    if isinstance(given, Value):
        return given.name
    array = np.array(given, np.float32 if isinstance(given, float) else None)
    return _append(body, "Constant", [], {"value": numpy_helper.from_array(array)}).name


def _append(body: list[NodeProto], op_type: str, inputs: list[str], attributes: dict[str, Any]) -> Value:
    node = helper.make_node(op_type, inputs, [f"{op_type}_{len(body)}"])
    for key, value in attributes.items():
        if isinstance(value, Value):
            node.attribute.add(
                name=key, ref_attr_name=value.name, type=_ATTRIBUTE_TYPES[type(value).__name__]
            )
        else:
            node.attribute.append(helper.make_attribute(key, value))
    body.append(node)
    return Value(node.output[0], body)
