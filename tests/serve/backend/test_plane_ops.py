"""The ops of the rewrite for CUDA, against their ONNX functions on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ap2serve.backend.sessions import Session
from tests.serve.backend.graphs import one_op
from tests.serve.backend.test_moment_ops import gaussians

# The CPU has no kernels of its own for these.
pytestmark = pytest.mark.parametrize("implementation", ["gpu-kernels"], indirect=True)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "pad"),
    [
        ((1, 1, 1, 1), 3, 1, 1),
        ((2, 3, 3, 3), 3, 1, 0),
        ((2, 5, 7, 37), 3, 1, 1),
        ((3, 2, 16, 15), 3, 2, 1),
        ((1, 3, 10, 9), 3, 4, 0),
        ((2, 3, 13, 11), 1, 1, 0),
        ((1, 2, 64, 64), 3, 1, 1),
    ],
)
def test_plane_ops_match_their_functions(run, cpu, shape, size, stride, pad):
    generator, channels = np.random.default_rng(0), shape[1]
    mean, variance = gaussians(shape)
    taps, bias = generator.random((channels, 1, size, size), "f"), generator.standard_normal(channels, "f")
    window = {"channels": channels, "stride": stride, "pad": pad}
    for op, arrays, attributes in [
        ("PlaneRelu", [mean, variance, taps, bias], {"alpha": 0.1, "dropout": 0.2}),
        ("PlaneFirstDropout", [mean, taps], {"rate": 0.3}),
    ]:
        model, feeds = one_op(op, arrays, **attributes, **window)
        got, expected = run(op, *arrays, **attributes, **window), Session(model, cpu, native=False).run(feeds)
        for value, reference in zip(got if op == "PlaneRelu" else [got], expected, strict=True):
            assert_allclose(value, reference, rtol=1e-4, atol=2e-5, strict=True)
