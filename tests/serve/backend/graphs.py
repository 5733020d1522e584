"""Small graphs around the custom ops."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ap2serve.backend.ort import open_session, session_options
from ap2serve.bundle.op_definitions import DOMAIN, DOMAIN_VERSION, OPSET, functions
from tests.serve.backend.plane_ops import plane_functions

FUNCTIONS = [*functions(), *plane_functions()]
OUTPUT_COUNTS = {function.name: len(function.output) for function in FUNCTIONS} | {"FilteredRelu": 3}
OUTPUT_RANKS = {"GaussianSoftmax": [2, 2, 1, 1, 2, 2], "NearestClass": [1]}


def model_of(nodes, inputs, outputs, initializers=(), definitions=None):
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(initializers))
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    return helper.make_model(graph, opset_imports=opsets, functions=definitions or functions(), ir_version=9)


def one_op(op, arrays, **attributes):
    """A model of one node that takes arrays of these shapes and types, and its feeds."""
    feeds = {f"in{n}": np.asarray(array) for n, array in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    names = [f"out{n}" for n in range(OUTPUT_COUNTS.get(op, 1))]
    ranks = OUTPUT_RANKS.get(op, [feeds["in0"].ndim] * len(names))
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)
        for name, rank in zip(names, ranks, strict=True)
    ]
    node = helper.make_node(op, list(feeds), names, domain=DOMAIN, **attributes)
    return model_of([node], inputs, outputs, definitions=FUNCTIONS if op.startswith("Plane") else None), feeds


def run_kernel(cpu, library, op, arrays, **attributes):
    """With no check at load, and no falling back."""
    model, feeds = one_op(op, arrays, **attributes)
    return open_session(model, cpu, session_options(cpu, library)).run(None, feeds)


def blocked(x, block):
    """An NCHW array as the blocked layout stores it, which keeps the shape."""
    return x.reshape(len(x), -1, block, *x.shape[2:]).transpose(0, 1, 3, 4, 2).reshape(x.shape)


class Network:
    """Builds graphs with random weights, a node at a time."""

    def __init__(self):
        self.nodes, self.inputs, self.weights = [], [], []
        self.generator = np.random.default_rng(0)

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def plain(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def custom(self, op, *inputs, **attributes):
        names = [f"t{len(self.nodes)}_{n}" for n in range(OUTPUT_COUNTS.get(op, 1))]
        self.nodes.append(helper.make_node(op, inputs, names, domain=DOMAIN, **attributes))
        return names if len(names) > 1 else names[0]

    def conv(self, x, inputs, outputs, size=3, group=1, squared=False, stride=1):
        weight = self.generator.normal(
            0, (2 * group / inputs) ** 0.5 / size, (outputs, inputs // group, size, size)
        )
        weight = self.constant((weight**2 if squared else weight).astype("f"))
        return self.plain("Conv", x, weight, pads=[size // 2] * 4, group=group, strides=[stride] * 2)

    def model(self, *outputs, axis="N"):
        values = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [axis, *[None] * 3]) for name in outputs
        ]
        return model_of(self.nodes, self.inputs, values, self.weights)


def moment_network(channels):
    """The shape of an ap2 graph: both kinds of variance convolution, pooling, a residual and a branch."""
    net = Network()
    mean = net.plain("Relu", net.conv(net.input("image", ["N", 3, 13, 11]), 3, channels))
    variance = net.custom("FirstDropout", mean, rate=0.2)
    depthwise = net.conv(variance, channels, channels, group=channels, squared=True)
    moments = net.conv(mean, channels, channels), net.conv(depthwise, channels, channels, 1, squared=True)
    skip = net.custom("Relu", *net.custom("MaxPool2x2", *moments), alpha=0.1, dropout=0.2)
    tap = net.plain("GlobalAveragePool", skip[0])
    moments = [net.conv(x, channels, channels, squared=n == 1) for n, x in enumerate(skip)]
    moments = [net.plain("Add", *pair) for pair in zip(moments, skip, strict=True)]
    moments = net.custom("Relu", *moments, alpha=0.0, dropout=0.0)
    moments = [net.plain("Concat", *pair, axis=1) for pair in zip(moments, skip, strict=True)]
    mean, variance = (net.plain("AveragePool", x, kernel_shape=[2, 2]) for x in moments)
    variance = net.custom(
        "Dropout", mean, net.plain("Mul", variance, net.constant(np.float32(0.25))), rate=0.1
    )
    return net.model(
        net.conv(mean, 2 * channels, 10), net.conv(variance, 2 * channels, 10, squared=True), tap
    )


def sampling_network(channels):
    """The shape of an mc graph."""
    net = Network()
    rows, keys = (net.input(name, ["samples"], TensorProto.INT64) for name in ("rows", "keys"))
    x = net.plain("Gather", net.input("features", ["N", channels, 7, 5]), rows, axis=0)
    for site in range(3):
        x = net.custom("SampleDropout", x, keys, rate=0.3, site=site)
        x = net.plain("Relu", net.conv(x, channels, channels))
    return net.model(x, axis="samples")
