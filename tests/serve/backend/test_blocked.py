"""Graphs lowered to the blocked layout, against the portable graphs they came from."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ap2serve.backend.cpu_setups import block_size, lower
from ap2serve.backend.sessions import Session
from tests.serve.backend.graphs import Network, moment_network, sampling_network

pytestmark = pytest.mark.skipif(block_size() == 1, reason="onnxruntime has no blocked layout on this CPU")


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f")


def assert_lowering_agrees(model, feeds, cpu):
    session = Session(model, cpu)
    assert session.layout == "blocked"
    for got, expected in zip(session.run(feeds), Session(model, cpu, native=False).run(feeds), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=2e-5)


def conversions(model, library):
    ops = Counter(node.op_type for node in lower(model, library).graph.node)
    return ops["ReorderInput"], ops["ReorderOutput"]


@pytest.mark.parametrize("channels", [5, 12, 16, 20, 48])
def test_moments_survive_at_any_channel_count(cpu, library, channels):
    assert_lowering_agrees(moment_network(channels), {"image": normal(7, 3, 13, 11)}, cpu)


@pytest.mark.parametrize("channels", [5, 12, 16, 20, 48])
def test_masks_do_not_depend_on_the_layout(cpu, library, channels):
    feeds = {"features": normal(3, channels, 7, 5), "rows": np.arange(29) % 3, "keys": np.arange(29) << 40}
    assert_lowering_agrees(sampling_network(channels), feeds, cpu)


def test_layouts_change_only_at_the_ends(library):
    assert conversions(moment_network(32), library) == (0, 2)  # the pooled output is alike in both
    assert conversions(sampling_network(32), library) == (1, 1)


@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_broadcasts_within_an_image_stay_right(cpu, library, op):
    net = Network()
    x = net.custom("FirstDropout", net.conv(net.input("image", ["N", 3, 5, 5]), 3, 32), rate=0.5)
    by_channel = net.plain(op, x, net.plain("GlobalAveragePool", x))
    by_constant = net.plain(op, x, net.constant(normal(32, 1, 1)))
    by_pixel = net.plain(op, x, net.conv(x, 32, 1))
    model = net.model(*(net.conv(y, 32, 16) for y in (by_channel, by_constant, by_pixel)))
    assert_lowering_agrees(model, {"image": normal(3, 3, 5, 5) / 4}, cpu)
