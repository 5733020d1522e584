"""The torch functions that rules may use, each with its ONNX form."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto
from torch import Tensor

from ap2zoo.lowering.symbols import TRANSLATIONS, Recorder

_TO_THE_END = 2**62

_SAME_ARGUMENTS = {
    **{name: name.capitalize() for name in ("abs", "add", "div", "erf", "exp", "log", "mul", "neg", "pow")},
    **{name: name.capitalize() for name in ("relu", "sigmoid", "softplus", "sqrt", "sub", "tanh")},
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
    def reduce(onnx: Recorder, x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> str:
        return onnx.op(op_type, x, [dim] if isinstance(dim, int) else list(dim), keepdims=int(keepdim))

    return reduce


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
    leaky_relu=lambda onnx, x, negative_slope, inplace: onnx.op("LeakyRelu", x, alpha=float(negative_slope)),
    cat=lambda onnx, tensors, dim: onnx.op("Concat", *tensors, axis=dim),
    unsqueeze=lambda onnx, x, dim: onnx.op("Unsqueeze", x, [dim]),
    reshape=lambda onnx, x, *shape: onnx.op("Reshape", x, list(shape)),
    permute=lambda onnx, x, *order: onnx.op("Transpose", x, perm=list(order)),
    index_select=lambda onnx, x, dim, index: onnx.op("Gather", x, index, axis=dim),
    expand=lambda onnx, x, *shape: onnx.op("Expand", x, [max(size, 1) for size in shape]),
    float=lambda onnx, x: onnx.op("Cast", x, to=TensorProto.FLOAT),
    prelu=lambda onnx, x, slope: onnx.op("PRelu", x, onnx.op("Reshape", slope, [-1, *[1] * (x.ndim - 2)])),
    elu=lambda onnx, x, alpha, inplace: onnx.op("Elu", x, alpha=float(alpha)),
    gelu=lambda onnx, x, approximate="none": onnx.op("Gelu", x, approximate=approximate),
    silu=lambda onnx, x, inplace: onnx.op("Mul", x, onnx.op("Sigmoid", x)),
    hardsigmoid=lambda onnx, x, inplace=False: onnx.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    hardswish=lambda onnx, x, inplace=False: onnx.op("HardSwish", x),
)


@translates("linear")
def _linear(onnx: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
    if x.ndim == 2:
        return onnx.op("Gemm", x, weight, bias, transB=1)
    product = onnx.op("MatMul", x, onnx.op("Transpose", weight))
    return product if bias is None else onnx.op("Add", product, bias)


@translates("conv2d")
def _conv2d(
    onnx: Recorder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> str:
    geometry = {"strides": stride, "pads": [*padding, *padding], "dilations": dilation, "group": groups}
    return onnx.op("Conv", x, weight, bias, kernel_shape=list(weight.shape[2:]), **geometry)


@translates("batch_norm")
def _batch_norm(onnx: Recorder, x: Tensor, running_mean: Tensor, running_var: Tensor, **rest: Any) -> str:
    inputs = (x, rest["weight"], rest["bias"], running_mean, running_var)
    return onnx.op("BatchNormalization", *inputs, epsilon=float(rest["eps"]))


@translates("layer_norm")
def _layer_norm(onnx: Recorder, x: Tensor, normalized_shape: Sequence[int], **rest: Any) -> str:
    settings = {"axis": -len(normalized_shape), "epsilon": float(rest["eps"])}
    return onnx.op("LayerNormalization", x, rest["weight"], rest["bias"], **settings)


def _window(
    kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil: bool
) -> dict[str, Any]:
    return {"kernel_shape": kernel, "strides": stride, "pads": [*padding, *padding], "ceil_mode": int(ceil)}


@translates("max_pool2d")
def _max_pool2d(onnx: Recorder, x: Tensor, kernel_size: Sequence[int], **rest: Any) -> str:
    return onnx.op("MaxPool", x, **_window(kernel_size, rest["stride"], rest["padding"], rest["ceil_mode"]))


@translates("avg_pool2d")
def _avg_pool2d(
    onnx: Recorder,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> str:
    if tuple(kernel_size) == x.shape[2:] and not any(padding):
        return onnx.op("GlobalAveragePool", x)
    window = _window(kernel_size, stride or kernel_size, padding, ceil_mode)
    return onnx.op("AveragePool", x, **window, count_include_pad=int(count_include_pad))


@translates("pad")
def _pad(
    onnx: Recorder, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = 0
) -> str:
    unpadded = [0] * (x.ndim - len(pad) // 2)
    pads = [*unpadded, *pad[-2::-2], *unpadded, *pad[::-2]]
    return onnx.op("Pad", x, pads, value or 0, mode={"replicate": "edge", "circular": "wrap"}.get(mode, mode))


@translates("getitem")
def _slices(onnx: Recorder, x: Tensor, slices: Sequence[slice]) -> str:
    starts = [part.start or 0 for part in slices]
    ends = [_TO_THE_END if part.stop is None else part.stop for part in slices]
    return onnx.op("Slice", x, starts, ends, list(range(len(slices))), [part.step or 1 for part in slices])
