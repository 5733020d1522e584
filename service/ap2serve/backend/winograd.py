"""Exact variance convolutions by Winograd's method, which service/kernels/winograd.h implements.

Its rounding is some ten times that of a direct sum. A variance can spare that, so the means are left as they are.
"""

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, helper, numpy_helper

from ap2serve.backend.blocked import NCHWC, settings_of, shapes_in
from ap2serve.bundle.op_definitions import DOMAIN, custom_op

_TO_TERMS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_SUITED = {"group": 1, "strides": [1, 1], "pads": [1] * 4, "dilations": [1, 1], "auto_pad": b"NOTSET"}
# It works on 4×4 pixels of 16 tiles at a time, with four times the weights, which should stay in cache.
_LEAST_SIDE, _MOST_WEIGHTS = 12, 128 * 128 * 9


def speed_up_variances(graph: GraphProto, block: int) -> None:
    """Rewrite, in place, a graph that `keep_blocked` has been through."""
    shapes, weights = shapes_in(graph), {tensor.name: tensor for tensor in graph.initializer}
    variances = {node.output[-1] for node in graph.node if (op := custom_op(node)) and op.images is None}
    for node in graph.node:
        if (node.domain, node.op_type, len(node.input)) != (NCHWC, "Conv", 2) or node.input[
            0
        ] not in variances:
            continue
        given, sides = {"pads": [0] * 4} | settings_of(node), shapes.get(node.input[0], ())[2:]
        taps = numpy_helper.to_array(weights[node.input[1]])
        if (
            all(given[name] == _SUITED.get(name) for name in given.keys() - {"kernel_shape"})
            and taps.shape[2:] == (3, 3)
            and taps.shape[1] % block == 0
            and taps.size <= _MOST_WEIGHTS
            and taps.min() >= 0
            and min(sides, default=0) >= _LEAST_SIDE
        ):
            name = f"{node.output[0]}/terms"
            graph.initializer.append(numpy_helper.from_array(as_terms(taps, block), name))
            inputs = node.input[0], name
            node.CopyFrom(helper.make_node("VarianceConv", inputs, node.output, domain=DOMAIN, block=block))


def as_terms(taps: NDArray[np.float32], block: int) -> NDArray[np.float32]:
    """From the order in which onnxruntime stores them: blocks of outputs and of inputs, pixels, then the blocks."""
    stored = taps.reshape(len(taps) // block, -1, 3, 3, block, block)
    terms = np.einsum("ay,bx,OIyxio->OabIio", _TO_TERMS, _TO_TERMS, stored, optimize=True)
    return np.asarray(terms.reshape(len(terms), 36, -1, block), np.float32)
