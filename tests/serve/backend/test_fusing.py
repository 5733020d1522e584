"""The ops that take over a depthwise convolution, and where the lowering puts them."""

from collections import Counter

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

from ap2serve.backend.cpu_setups import block_size, lower
from tests.serve.backend.graphs import Network, blocked, run_kernel
from tests.serve.backend.test_blocked import assert_lowering_agrees, normal

needs_blocks = pytest.mark.skipif(block_size() == 1, reason="no blocked layout on this CPU")


def depthwise(x, taps, stride, pad):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwyx,cyx->nchw", windows, taps[:, 0])


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize(
    ("height", "width", "stride", "pad"),
    [(1, 1, 1, 1), (3, 3, 1, 0), (7, 37, 1, 1), (8, 5, 2, 1), (10, 9, 4, 0)],
)
def test_filtering_ops_equal_their_steps(cpu, library, block, height, width, stride, pad):
    mean, variance = normal(2, 3, 32, height, width)
    variance, taps = variance**2, normal(32, 1, 3, 3) ** 2
    blocked_taps = blocked(taps.reshape(1, 32, 3, 3), block).reshape(taps.shape)
    inputs = [blocked(mean, block), blocked(variance, block), blocked_taps]
    window = {"block": block, "stride": stride, "pad": pad}

    means, variances = run_kernel(cpu, library, "Relu", [mean, variance], alpha=0.1, dropout=0.2)
    expected = means, depthwise(variances, taps, stride, pad), means.mean((2, 3), keepdims=True)
    got = run_kernel(cpu, library, "FilteredRelu", inputs, alpha=0.1, dropout=0.2, **window)
    for value, reference in zip(got, expected, strict=True):
        assert_allclose(value, blocked(reference, block), rtol=1e-5, atol=1e-6)

    (got,) = run_kernel(cpu, library, "FilteredFirstDropout", inputs[::2], rate=0.2, **window)
    assert_allclose(got, blocked(depthwise(mean**2 / 4, taps, stride, pad), block), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "changes", "cause"),
    [
        ((1, 8, 4, 4), {"block": 4}, "8 or 16"),
        ((1, 8, 4, 4), {"stride": 0}, "stride"),
        ((1, 8, 4, 4), {"pad": 2}, "padding"),
        ((1, 8, 4, 2), {"pad": 0}, "smaller than the window"),
        ((1, 8, 4, 4), {"block": 16}, "whole blocks"),
        ((1, 16, 4, 4), {}, "shapes"),
    ],
)
def test_filtering_ops_refuse_malformed_nodes(cpu, library, shape, changes, cause):
    attributes = {"rate": 0.2, "block": 8, "stride": 1, "pad": 1} | changes
    with pytest.raises(Exception, match=cause):
        run_kernel(cpu, library, "FilteredFirstDropout", [normal(*shape), normal(8, 1, 3, 3)], **attributes)


@needs_blocks
@pytest.mark.parametrize(
    ("geometry", "twist", "fused"),
    [
        ({"pads": [1] * 4}, None, True),
        ({"pads": [1] * 4, "strides": [2, 2]}, None, True),
        ({}, None, True),
        ({"pads": [1] * 4}, "the Relu's input is read again", True),
        ({"pads": [1] * 4}, "the variance is read again", False),
        ({"pads": [1] * 4}, "a bias", False),
        ({"pads": [1] * 4}, "an activation", False),
        ({"pads": [0, 0, 1, 1]}, None, False),
        ({"pads": [2] * 4}, None, False),
        ({"strides": [1, 2]}, None, False),
        ({"dilations": [2, 2]}, None, False),
        ({"auto_pad": "SAME_UPPER"}, None, False),
    ],
)
def test_only_a_bare_depthwise_convolution_is_taken_over(cpu, library, geometry, twist, fused):
    net, channels = Network(), 20  # the last block is part empty
    image = net.input("image", ["N", 3, 9, 8])
    before = net.conv(image, 3, channels), net.conv(net.plain("Abs", image), 3, channels, squared=True)
    mean, variance = net.custom("Relu", *before, alpha=0.1, dropout=0.2)
    weights = [normal(channels, 1, 3, 3), *[normal(channels)] * (twist == "a bias")]
    filtered = net.plain("Conv", variance, *map(net.constant, weights), group=channels, **geometry)
    if twist == "an activation":
        filtered = net.plain("Relu", filtered)
    again = {"the Relu's input is read again": before[0], "the variance is read again": variance}
    last = [filtered, mean, net.plain("Add", again.get(twist, mean), mean)]
    model = net.model(*(net.conv(x, channels, 16) for x in last), net.plain("GlobalAveragePool", mean))
    ops = Counter(node.op_type for node in lower(model, library).graph.node)
    assert (ops["FilteredRelu"], ops["GlobalAveragePool"]) == (fused, not fused)
    assert_lowering_agrees(model, {"image": normal(3, 3, 9, 8)}, cpu)
