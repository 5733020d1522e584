"""The op that takes over an exact variance convolution, and where the lowering puts it."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from ap2serve.backend.cpu_setups import block_size, lower
from ap2serve.backend.winograd import as_terms
from tests.serve.backend.graphs import Network, blocked, run_kernel
from tests.serve.backend.test_blocked import assert_lowering_agrees, normal


def convolved(cpu, library, x, taps, block):
    stored = taps.reshape(-1, block, taps.shape[1] // block, block, 3, 3).transpose(0, 2, 4, 5, 3, 1)
    arrays = [blocked(x, block), as_terms(stored.reshape(taps.shape), block)]
    return run_kernel(cpu, library, "VarianceConv", arrays, block=block)[0]


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (16, 16), (13, 6), (5, 39)])
def test_it_equals_the_direct_sum_whatever_else_is_in_the_batch(cpu, library, block, height, width):
    x, taps = normal(3, 32, height, width) ** 2, normal(48, 32, 3, 3) ** 2
    windows = sliding_window_view(np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.einsum("nihwyx,oiyx->nohw", windows, taps, optimize=True)
    got = convolved(cpu, library, x, taps, block)
    assert_allclose(got, blocked(expected, block), rtol=3e-5)
    assert_array_equal(convolved(cpu, library, x[2:], taps, block), got[2:])


def test_rounding_gives_no_negative_variance_and_an_overflow_stays_in_its_image(cpu, library):
    x, taps = np.zeros((2, 16, 8, 8), "f"), normal(16, 16, 3, 3) ** 2
    x[:, 0, 1, 1] = 1e6, np.inf
    finite, overflowed = convolved(cpu, library, x, taps, 16)
    assert finite.min() == 0
    assert not np.isfinite(overflowed).all()
    assert not np.signbit(overflowed).any()  # `Relu` would take such a NaN for 0


@pytest.mark.parametrize(("shape", "cause"), [((1, 8, 4, 4), "whole blocks"), ((1, 32, 4, 4), "shapes")])
def test_it_refuses_malformed_nodes(cpu, library, shape, cause):
    with pytest.raises(Exception, match=cause):
        run_kernel(cpu, library, "VarianceConv", [normal(*shape), normal(1, 36, 16, 16)], block=16)


@pytest.mark.skipif(block_size() == 1, reason="no blocked layout on this CPU")
@pytest.mark.parametrize(
    ("changes", "twist", "taken"),
    [
        ({}, None, True),
        ({}, "a small plane", False),
        ({}, "negative weights", False),
        ({}, "a mean", False),
        ({}, "a bias", False),
        ({}, "an activation", False),
        ({"pads": [0] * 4}, None, False),
        ({"strides": [2, 2]}, None, False),
        ({"dilations": [2, 2]}, None, False),
    ],
)
def test_only_a_bare_convolution_of_variances_is_taken_over(cpu, library, changes, twist, taken):
    net, shape = Network(), (3, 8 if twist == "a small plane" else 13, 14)
    image = net.input("image", ["N", *shape])
    before = net.conv(image, 3, 20), net.conv(net.plain("Abs", image), 3, 20, squared=True)
    mean, variance = net.custom("Relu", *before, alpha=0.1, dropout=0.2)  # the last block is part empty
    weights = [normal(24, 20, 3, 3) ** (1 if twist == "negative weights" else 2) / 180]
    weights += [normal(24)] * (twist == "a bias")
    source, geometry = mean if twist == "a mean" else variance, {"pads": [1] * 4} | changes
    result = net.plain("Conv", source, *map(net.constant, weights), **geometry)
    model = net.model(net.plain("Tanh", result) if twist == "an activation" else result)
    assert ("VarianceConv" in {node.op_type for node in lower(model, library).graph.node}) == taken
    assert_lowering_agrees(model, {"image": normal(3, *shape)}, cpu)
