"""The rewrite for CUDA. With its ops as ONNX functions, the CPU can tell whether it keeps a graph's meaning."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ap2serve.backend.fusing import fused_for_cuda
from ap2serve.backend.load_check import made_up_feeds
from ap2serve.backend.ort import ONE_CORE, open_session, session_options
from ap2serve.tasks import open_bundle
from tests.serve.backend.graphs import Network
from tests.serve.backend.plane_ops import plane_functions
from tests.serve.backend.zoo import BUNDLES, graphs_like


def checked_ops(model):
    """Counts the rewritten model's ops, once it has given the numbers of the original."""
    before, feeds = model.SerializeToString(), made_up_feeds(model, 2)
    fused = fused_for_cuda(model)
    assert model.SerializeToString() == before
    fused.functions.extend(plane_functions())
    got, expected = (
        open_session(one, ONE_CORE, session_options(ONE_CORE)).run(None, feeds) for one in (fused, model)
    )
    for value, reference in zip(got, expected, strict=True):
        assert_allclose(value, reference, rtol=1e-3, atol=2e-5 * max(1, np.abs(reference).max()))
    return Counter(f"{node.op_type}+" if len(node.input) == 3 else node.op_type for node in fused.graph.node)


@pytest.mark.parametrize(("bundle", "graph"), graphs_like("ap2"))
def test_the_zoo_keeps_its_numbers(bundle, graph):
    checked_ops(open_bundle(BUNDLES[bundle]).graph(graph))


@pytest.mark.parametrize(
    ("twist", "biases_left", "convolutions"),
    [
        (None, 0, 2),
        ("pooling", 0, 2),
        ("a residual sum", 0, 2),
        ("stride", 0, 2),
        ("the convolution's output is read again", 1, 2),
        ("the convolution's output is a result", 1, 2),
        ("the variance is read again", 0, 3),
        ("the variance is a result", 0, 3),
        ("dilation", 0, 3),
        ("two filters to a channel", 0, 3),
        ("a large plane", 1, 3),
        ("an unknown size", 1, 3),
    ],
)
def test_a_layer_is_fused_as_far_as_is_safe(twist, biases_left, convolutions):
    net, draw = Network(), np.random.default_rng(0).uniform
    height = {"a large plane": 456, "an unknown size": "H"}.get(twist, 8)
    image = net.input("image", ["N", 3, height, 9])
    weight, bias = (net.constant(draw(-1, 1, shape).astype("f")) for shape in ((5, 3, 1, 1), 5))
    before = net.plain("Conv", image, weight, bias), net.conv(image, 3, 5, squared=True)
    pooled = net.custom("MaxPool2x2", *before) if twist == "pooling" else before
    if twist == "a residual sum":
        pooled = net.plain("Add", before[1], before[0]), before[1]
    mean, variance = net.custom("Relu", *pooled, alpha=0.1, dropout=0.2)
    taps = net.constant(draw(0, 1, (10 if twist == "two filters to a channel" else 5, 1, 3, 3)).astype("f"))
    geometry = {"stride": {"strides": [2, 2]}, "dilation": {"dilations": [2, 2]}}.get(twist, {})
    results = [net.plain("Conv", variance, taps, group=5, pads=[1] * 4, **geometry), mean]
    results.append(net.plain("Concat", net.plain("GlobalAveragePool", mean), axis=1))
    for name, value in (("the convolution's output", before[0]), ("the variance", variance)):
        if twist in (f"{name} is read again", f"{name} is a result"):
            results.append(value if twist.endswith("result") else net.plain("Neg", value))
    ops = checked_ops(net.model(*results))
    assert (ops["Conv+"], ops["Conv"] + ops["Conv+"], ops["Concat"]) == (biases_left, convolutions, 0)
    assert ops["PlaneRelu"] == 1 - ops["GlobalAveragePool"] == (height == 8)
