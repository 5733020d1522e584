"""Fewer kernel launches on a GPU, where at small batches their number sets the time.

Between two convolutions, an ap2 graph adds a bias, applies `Relu`, filters the variance channel by channel
and pools the mean for novelty. One kernel can do all four. The fused ops exist only in a graph rewritten at
load, never in a bundle; service/kernels/planes_cuda.h implements them.
"""

import numpy as np
from numpy.typing import NDArray
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper, shape_inference

from ap2serve.backend.fusing import depthwise_window, readers_in
from ap2serve.bundle.op_definitions import DOMAIN, custom_op, parse

_LARGEST_PLANE = 4096  # the pixels that the kernels hold in shared memory

_FILTER = """
    pad = Constant <value_int: int = @pad> ()
    stride = Constant <value_int: int = @stride> ()
    axes = Constant <value_ints = [2, 3]> ()
    starts = Constant <value_ints = [0, 0]> ()
    ends = Constant <value_ints = [9223372036854775807, 9223372036854775807]> ()
    two = Constant <value_ints = [2]> ()
    four = Constant <value_ints = [4]> ()
    pads = Expand (pad, four)
    steps = Expand (stride, two)
    padded = Pad (variance, pads, , axes)
    everywhere = Conv <group: int = @channels> (padded, taps)
    filtered = Slice (everywhere, starts, ends, axes, steps)
"""
_DEFINITIONS = [
    f"""PlaneRelu <alpha, dropout, channels, stride, pad> (gap, spread, taps, bias) => (mean, filtered, pooled) {{
        pixel_axes = Constant <value_ints = [1, 2]> ()
        shift = Unsqueeze (bias, pixel_axes)
        shifted = Add (gap, shift)
        mean, variance = {DOMAIN}.Relu <alpha: float = @alpha, dropout: float = @dropout> (shifted, spread)
        pooled = GlobalAveragePool (mean)
        {_FILTER}
    }}""",
    f"""PlaneFirstDropout <rate, channels, stride, pad> (mean, taps) => (filtered) {{
        variance = {DOMAIN}.FirstDropout <rate: float = @rate> (mean)
        {_FILTER}
    }}""",
]


def plane_functions() -> list[FunctionProto]:
    return [parse(definition) for definition in _DEFINITIONS]


def fused_for_cuda(model: ModelProto) -> ModelProto:
    """A model that gives the same outputs. Its nodes are not in order, which onnxruntime does not mind."""
    if not any(map(_filters, model.graph.node)):
        return model
    fused = shape_inference.infer_shapes(model, data_prop=True)  # a copy
    fuser = _Fuser(fused.graph)
    for node in fused.graph.node:
        if _filters(node):
            fuser.fuse(node)
        elif node.op_type == "Concat" and len(node.input) == 1:  # it would launch a copy
            node.op_type = "Identity"
            del node.attribute[:]
    kept = [node for node in fused.graph.node if node.output]
    del fused.graph.node[:]
    fused.graph.node.extend(kept)
    fused.functions.extend(plane_functions())
    return fused


def _filters(node: NodeProto) -> bool:
    op = custom_op(node)
    return op is not None and op.filters


class _Fuser:
    """Leaves the nodes that it absorbs with no outputs."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._readers = readers_in(graph)
        self._makers = {name: node for node in graph.node for name in node.output}
        self._results = {value.name for value in graph.output}
        self._shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer} | {
            value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)  # 0 if unknown
            for value in (*graph.input, *graph.value_info, *graph.output)
        }

    def fuse(self, node: NodeProto) -> None:
        shape = self._shapes.get(node.input[0], ())
        if len(shape) != 4 or not shape[1] or not 0 < shape[2] * shape[3] <= _LARGEST_PLANE:
            return
        channels, variance, makes_means = shape[1], node.output[-1], len(node.output) == 2
        conv = self._only_reader(variance)
        if conv and conv.input[0] == variance and (window := self._window(conv, channels)):
            node.input.append(conv.input[1])
            node.output[-1] = conv.output.pop()
        elif makes_means:  # still worth it for the bias, with a filter that changes nothing
            window = 1, 0
            node.input.append(self._constant(f"{variance}/taps", np.ones((channels, 1, 1, 1), np.float32)))
        else:
            return
        if makes_means:
            bias = self._take_bias(node.input[0])
            node.input.append(bias or self._constant(f"{variance}/bias", np.zeros(channels, np.float32)))
            node.output.append(f"{variance}/pooled")
            for pool in self._readers[node.output[0]]:
                if pool.op_type == "GlobalAveragePool":
                    pool.op_type, pool.input[0] = "Identity", node.output[-1]
        node.op_type = f"Plane{node.op_type}"
        settings = {"channels": channels, "stride": window[0], "pad": window[1]}
        node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())

    def _window(self, conv: NodeProto, channels: int) -> tuple[int, int] | None:
        window = depthwise_window(conv, self._shapes)
        return window if window and self._shapes[conv.input[1]][0] == channels else None

    def _take_bias(self, mean: str) -> str | None:
        """Removes the bias of the convolution that makes this mean. A maximum or a sum would pass it on."""
        maker = self._makers.get(mean)
        if maker is None or self._only_reader(mean) is None:
            return None
        if (maker.domain, maker.op_type) == (DOMAIN, "MaxPool2x2") and mean == maker.output[0]:
            return self._take_bias(maker.input[0])
        if maker.op_type == "Add":
            shape = self._shapes.get(mean, (0, 0))[1:]
            terms = (name for name in maker.input if self._shapes.get(name, ())[1:] == shape)
            return next(filter(None, map(self._take_bias, terms)), None)
        return maker.input.pop() if maker.op_type == "Conv" and len(maker.input) == 3 else None

    def _only_reader(self, name: str) -> NodeProto | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self._results else None

    def _constant(self, name: str, values: NDArray[np.float32]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name
