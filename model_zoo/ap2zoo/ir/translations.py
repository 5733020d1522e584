"""The torch functions that rules may use, each with its ONNX form. One that serves a single op is in that op's file."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

# torch function's name -> (recorder, *its arguments) -> the name of the ONNX value
TRANSLATIONS: dict[str, Callable[..., str]] = {}

_SAME_ARGUMENTS = {
    **{name: name.capitalize() for name in ("abs", "add", "div", "erf", "exp", "log", "mul", "neg", "pow")},
    **{name: name.capitalize() for name in ("relu", "sigmoid", "sqrt", "sub", "tanh")},
    **{name: name.capitalize() for name in ("cos", "reciprocal", "sign", "sin", "where")},
    **{"gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"},
    **{"logical_and": "And", "logical_or": "Or", "logical_not": "Not"},
    **{"radd": "Add", "rmul": "Mul", "truediv": "Div", "matmul": "MatMul"},
    **{"maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min"},
}


def translates(*names: str) -> Callable[[Callable[..., str]], Callable[..., str]]:
    def register(translation: Callable[..., str]) -> Callable[..., str]:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register


def _same_arguments(op_type: str) -> Callable[..., str]:
    return lambda onnx, *inputs: onnx.op(op_type, *inputs)


def _reduction(op_type: str) -> Callable[..., str]:
    return lambda onnx, x, dim, keepdim=False: onnx.op(
        op_type, x, np.ravel(dim).tolist(), keepdims=int(keepdim)
    )


TRANSLATIONS.update({name: _same_arguments(op_type) for name, op_type in _SAME_ARGUMENTS.items()})
TRANSLATIONS.update(
    sum=_reduction("ReduceSum"),
    mean=_reduction("ReduceMean"),
    amin=_reduction("ReduceMin"),
    amax=_reduction("ReduceMax"),
    logsumexp=_reduction("ReduceLogSumExp"),
    square=lambda onnx, x: onnx.op("Mul", x, x),
    rsqrt=lambda onnx, x: onnx.op("Reciprocal", onnx.op("Sqrt", x)),
    rsub=lambda onnx, x, other: onnx.op("Sub", other, x),
    rdiv=lambda onnx, x, other: onnx.op("Div", other, x),
    zeros_like=lambda onnx, x: onnx.op("Mul", x, 0),
    clamp=lambda onnx, x, min=None, max=None: onnx.op("Clip", x, min, max),
    softmax=lambda onnx, x, dim: onnx.op("Softmax", x, axis=dim),
    log_softmax=lambda onnx, x, dim: onnx.op("LogSoftmax", x, axis=dim),
    cat=lambda onnx, tensors, dim: onnx.op("Concat", *tensors, axis=dim),
    unsqueeze=lambda onnx, x, dim: onnx.op("Unsqueeze", x, [dim]),
    reshape=lambda onnx, x, *shape: onnx.op("Reshape", x, list(shape)),
    permute=lambda onnx, x, *order: onnx.op("Transpose", x, perm=list(order)),
    index_select=lambda onnx, x, dim, index: onnx.op("Gather", x, index, axis=dim),
    expand=lambda onnx, x, *shape: onnx.op("Expand", x, [max(size, 1) for size in shape]),
    float=lambda onnx, x: onnx.op("Cast", x, to=TensorProto.FLOAT),
)
