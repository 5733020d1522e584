"""Folding the steps between two convolutions of an ap2 graph into one op.

After `Relu` or `FirstDropout`, the variance is filtered channel by channel and the mean is pooled for novelty. On
a CPU those steps are bound by memory, and on a GPU the number of launches sets the time. The fused ops exist only
in a graph rewritten at load, never in a bundle; filtered.h and planes_cuda.h in service/kernels implement them.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper, shape_inference

from ap2serve.backend.blocked import NCHWC, settings_of, shapes_in
from ap2serve.bundle.op_definitions import DOMAIN, custom_op

_LARGEST_PLANE = 4096  # the pixels that the CUDA kernels hold in shared memory


def fuse_for_cpu(graph: GraphProto, block: int) -> None:
    """Rewrite, in place, a graph that `keep_blocked` has been through."""
    fuser, types = _Fuser(graph), {value.name: value.type for value in graph.value_info}
    for node in fuser.candidates:
        variance = node.output[-1]
        if variance in types and (window := fuser.take_filter(node, NCHWC)):
            fuser.finish(node, "Filtered", window, block=block)
            # onnxruntime reuses memory only where it knows the shapes.
            filtered = graph.value_info.add(name=node.output[len(node.output) // 2], type=types[variance])
            for axis in filtered.type.tensor_type.shape.dim[2:]:
                if axis.dim_value:
                    axis.dim_value = (axis.dim_value + 2 * window["pad"] - 3) // window["stride"] + 1
                else:
                    axis.Clear()
    fuser.drop_absorbed()


def fused_for_cuda(model: ModelProto) -> ModelProto:
    """For the CUDA kernels alone. Its nodes are not in order, which onnxruntime does not mind."""
    if not any(map(_filters, model.graph.node)):
        return model
    fused = shape_inference.infer_shapes(model, data_prop=True)  # a copy
    fuser = _Fuser(fused.graph)
    for node in fuser.candidates:
        shape = fuser.shapes.get(node.input[0], ())
        if len(shape) != 4 or not shape[1] or not 0 < shape[2] * shape[3] <= _LARGEST_PLANE:
            continue
        channels, window = shape[1], fuser.take_filter(node, "")
        if len(node.output) == 2:  # it makes the means too, and so adds their bias
            if window is None:  # still worth it, with a filter that changes nothing
                window = {"stride": 1, "pad": 0}
                node.input.append(fuser.constant(node, "taps", np.ones((channels, 1, 1, 1), np.float32)))
            bias = fuser.take_bias(node.input[0])
            node.input.append(bias or fuser.constant(node, "bias", np.zeros(channels, np.float32)))
        if window:
            fuser.finish(node, "Plane", window, channels=channels)
    for node in fused.graph.node:
        if node.op_type == "Concat" and len(node.input) == 1:  # it would launch a copy
            node.op_type = "Identity"
            del node.attribute[:]
    fuser.drop_absorbed()
    return fused


def _filters(node: NodeProto) -> bool:
    return (found := custom_op(node)) is not None and found.filters


class _Fuser:
    """Leaves the nodes that it absorbs with no outputs, until `drop_absorbed`."""

    def __init__(self, graph: GraphProto) -> None:
        self.candidates, self.shapes = list(filter(_filters, graph.node)), shapes_in(graph)
        self._graph, self._results = graph, {value.name for value in graph.output}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def take_filter(self, node: NodeProto, domain: str) -> dict[str, int] | None:
        """Absorbs a bare 3×3 depthwise convolution of the variance, and gives its stride and padding."""
        variance = node.output[-1]
        conv = self._only_reader(variance)
        if conv is None or (conv.domain, conv.op_type, conv.input[:-1]) != (domain, "Conv", [variance]):
            return None
        given = settings_of(conv)
        strides, pads = set(given.get("strides", [1])), set(given.get("pads", [0]))
        if not (
            self.shapes.get(conv.input[1]) == (given.get("group"), 1, 3, 3)
            and "activation" not in given
            and given.get("auto_pad", b"NOTSET") == b"NOTSET"
            and set(given.get("dilations", [1])) == {1}
            and len(strides) == 1
            and pads in ({0}, {1})
        ):
            return None
        node.input.append(conv.input[1])
        node.output[-1] = conv.output.pop()
        return {"stride": strides.pop(), "pad": pads.pop()}

    def take_bias(self, mean: str) -> str | None:
        """Removes the bias of the convolution that makes this mean. A maximum or a sum would pass it on."""
        maker = self._makers.get(mean)
        if maker is None or self._only_reader(mean) is None:
            return None
        if (maker.domain, maker.op_type) == (DOMAIN, "MaxPool2x2") and mean == maker.output[0]:
            return self.take_bias(maker.input[0])
        if maker.op_type == "Add":
            shape = self.shapes.get(mean, (0, 0))[1:]
            terms = (name for name in maker.input if self.shapes.get(name, ())[1:] == shape)
            return next(filter(None, map(self.take_bias, terms)), None)
        return maker.input.pop() if maker.op_type == "Conv" and len(maker.input) == 3 else None

    def finish(self, node: NodeProto, prefix: str, window: dict[str, int], **settings: int) -> None:
        """Makes it the fused op. One that makes the means pools them too."""
        if len(node.output) == 2:
            pools = (one for one in self._readers[node.output[0]] if one.op_type == "GlobalAveragePool")
            pool = next(pools, None)
            node.output.append(pool.output.pop() if pool else f"{node.output[0]}/pooled")
        node.op_type = prefix + node.op_type
        node.attribute.extend(helper.make_attribute(*setting) for setting in (window | settings).items())

    def constant(self, node: NodeProto, use: str, values: NDArray[np.float32]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(values, name := f"{node.output[0]}/{use}"))
        return name

    def drop_absorbed(self) -> None:
        kept = [node for node in self._graph.node if node.output]
        del self._graph.node[:]
        self._graph.node.extend(kept)

    def _only_reader(self, name: str) -> NodeProto | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self._results else None
