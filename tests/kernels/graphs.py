"""Small graphs around the custom ops."""

import numpy as np
from onnx import TensorProto, helper

from ap2serve.ops.functions import DOMAIN, DOMAIN_VERSION, OPSET, functions

OUTPUT_COUNTS = {"Relu": 2, "Max": 2, "MaxPool2x2": 2, "SoftmaxMoments": 4}


def model_of(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(initializers))
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions(), ir_version=9)


def one_op(op, arrays, **attributes):
    """A model of one node that takes arrays of these ranks and types, and its feeds."""
    feeds = {f"in{n}": np.asarray(array) for n, array in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feeds.items()
    ]
    names = [f"out{n}" for n in range(OUTPUT_COUNTS.get(op, 1))]
    ranks = [2, 2, 1, 1] if op == "SoftmaxMoments" else [feeds["in0"].ndim] * len(names)
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)
        for name, rank in zip(names, ranks, strict=True)
    ]
    node = helper.make_node(op, list(feeds), names, domain=DOMAIN, **attributes)
    return model_of([node], inputs, outputs), feeds
