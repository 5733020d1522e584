"""What the ops that are fused for CUDA mean, as ONNX functions. Only their kernels serve."""

from onnx import FunctionProto

from ap2serve.bundle.formulas import Float, Int, Value, as_function, op
from ap2serve.bundle.op_definitions import DOMAIN, OPS, OPSET

relu, first_dropout = OPS["Relu"].formula, OPS["FirstDropout"].formula
END = 2**63 - 1


def plane_functions() -> list[FunctionProto]:
    formulas = {"PlaneRelu": _plane_relu, "PlaneFirstDropout": _plane_first_dropout}
    return [as_function(name, formula, DOMAIN, OPSET) for name, formula in formulas.items()]


def _plane_relu(
    gap: Value,
    spread: Value,
    taps: Value,
    bias: Value,
    alpha: Float,
    dropout: Float,
    channels: Int,
    stride: Int,
    pad: Int,
) -> tuple[Value, ...]:
    mean, variance = relu(gap + op.Unsqueeze(bias, [1, 2]), spread, alpha, dropout)
    return mean, _filtered(variance, taps, channels, stride, pad), op.GlobalAveragePool(mean)


def _plane_first_dropout(
    mean: Value, taps: Value, rate: Float, channels: Int, stride: Int, pad: Int
) -> Value:
    return _filtered(first_dropout(mean, rate), taps, channels, stride, pad)


def _filtered(variance: Value, taps: Value, channels: Int, stride: Int, pad: Int) -> Value:
    everywhere = op.Conv(op.Pad(variance, op.Expand(pad, [4]), 0.0, [2, 3]), taps, group=channels)
    return op.Slice(everywhere, [0, 0], [END, END], [2, 3], op.Expand(stride, [2]))
