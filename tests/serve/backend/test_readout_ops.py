"""Every implementation of the ops that end an ap2 graph, against scipy in float64."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.spatial.distance import cdist

from ap2serve.backend.native import cuda_library
from ap2serve.backend.ort import open_session, session_options
from tests.serve.backend.graphs import one_op, run_kernel


def floats(arrays):
    return [np.asarray(array, np.float32) for array in arrays]


def softmax_inputs(images, classes, rank, points, scale=1):
    generator = np.random.default_rng(0)
    mean, variance = generator.normal(0, scale, (images, classes)), generator.gamma(2, 1, (images, classes))
    amendments = generator.normal(0, 0.3, (images, classes, 2 + rank))
    return floats(
        [
            mean,
            variance,
            amendments,
            *np.split(generator.normal(size=(rank + classes, points)), [rank]),
            [1.5],
        ]
    )


def softmax_reference(inputs):
    mean, variance, amendments, basis, points, temperature = (array.astype(float) for array in inputs)
    std = np.sqrt(variance)
    centre = (mean + std * amendments[..., 0]) / temperature
    directions = points + np.einsum("nkr,rq->nkq", amendments[..., 2:], basis)
    deviations = (std * np.exp(amendments[..., 1]))[..., None] * directions / temperature
    p = special.softmax(centre[..., None] + deviations, axis=1)
    entropy = stats.entropy(p.mean(2), axis=1)
    information = entropy - stats.entropy(p, axis=1).mean(1)
    return p.mean(2), p.var(2), entropy, information, centre, (deviations**2).mean(2)


def nearest_problem(images, width, rank, classes):
    """The op's inputs, and the distances that they stand for."""
    generator = np.random.default_rng(0)
    features, centres = generator.normal(1, 1, (images, width)), generator.normal(size=(classes, width))
    offset, centre, scale = generator.uniform(0.5, 1.5, (3, width))
    projection = np.linalg.qr(generator.normal(size=(width, rank)))[0].T * generator.uniform(0, 1, (rank, 1))
    precise = centres - centres @ projection.T @ projection
    inputs = [features, offset, 0.3, centre, scale, projection, -2 * precise, (centres * precise).sum(1)]
    x = (np.log(np.maximum(features + offset, 0.3)) - centre) * scale
    discounts = cdist(x @ projection.T, centres @ projection.T, "sqeuclidean")
    return floats(inputs), (cdist(x, centres, "sqeuclidean") - discounts).min(1)


@pytest.mark.parametrize(
    "sizes", [(1, 2, 1, 1), (3, 7, 5, 33), (9, 10, 10, 256), (2, 1000, 12, 77), (2, 35, 2, 700)]
)
@pytest.mark.parametrize("scale", [1, 100])
def test_gaussian_softmax_matches_float64(run, sizes, scale):
    inputs = softmax_inputs(*sizes, scale)
    got = run("GaussianSoftmax", *inputs)
    for value, reference in zip(got, softmax_reference(inputs), strict=True):
        assert_allclose(value, reference, rtol=1e-4, atol=5e-6)
    assert min(value.min() for value in got[:4]) >= 0


def test_zero_variance_gives_the_plain_softmax(run):
    mean, variance, *rest = softmax_inputs(3, 10, 4, 256)
    probabilities, variances, _, information, *_ = run("GaussianSoftmax", mean, 0 * variance, *rest)
    assert_allclose(probabilities, special.softmax(mean / 1.5, axis=1), rtol=1e-5)
    assert variances.max() < 1e-11
    assert information.max() < 1e-5


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (3, 13, 5, 7), (9, 272, 64, 10), (2, 70, 3, 1000), (2, 9001, 2, 3)]
)
def test_nearest_class_is_the_least_mahalanobis_distance(run, sizes):
    inputs, expected = nearest_problem(*sizes)
    assert_allclose(run("NearestClass", *inputs), expected, rtol=2e-5)


def test_a_broken_image_shows_and_leaves_the_others_alone(run):
    inputs = softmax_inputs(2, 5, 3, 64)
    expected = softmax_reference(inputs)[0][1]
    inputs[0][0, 0] = np.nan
    probabilities = run("GaussianSoftmax", *inputs)[0]
    assert np.isnan(probabilities[0, 0])
    assert_allclose(probabilities[1], expected, rtol=1e-4)

    inputs, expected = nearest_problem(2, 13, 5, 7)
    inputs[0][0, 0] = np.inf
    distances = run("NearestClass", *inputs)
    assert not np.isfinite(distances[0])
    assert_allclose(distances[1], expected[1], rtol=2e-5)


SMALL = {"GaussianSoftmax": softmax_inputs(2, 3, 4, 5), "NearestClass": nearest_problem(2, 5, 4, 3)[0]}


@pytest.mark.parametrize("op", SMALL)
def test_the_functions_pass_the_onnx_checker(op):
    onnx.checker.check_model(one_op(op, SMALL[op])[0], full_check=True)


@pytest.mark.parametrize("op", SMALL)
def test_kernels_refuse_any_input_of_another_shape(cpu, library, op):
    for index, array in enumerate(SMALL[op]):
        inputs = [*SMALL[op][:index], np.ones((*array.shape[:-1], 9), "f"), *SMALL[op][index + 1 :]]
        with pytest.raises(Exception, match="shapes of the inputs"):
            run_kernel(cpu, library, op, inputs)


def test_the_cpu_kernel_refuses_a_temperature_of_zero(cpu, library):
    with pytest.raises(Exception, match="temperature"):
        run_kernel(cpu, library, "GaussianSoftmax", [*SMALL["GaussianSoftmax"][:5], np.zeros(1, "f")])


@pytest.mark.parametrize("op", SMALL)
@pytest.mark.parametrize("native", [False, True])
def test_on_a_gpu_no_node_is_left_on_the_cpu(gpu, op, native):
    options = session_options(gpu, cuda_library() if native else None)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model, feeds = one_op(op, SMALL[op])
    assert np.isfinite(open_session(model, gpu, options).run(None, feeds)[0]).all()
