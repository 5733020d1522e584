"""Every implementation of the moment ops, against integrals and float64."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from scipy import integrate, stats

from tests.serve.backend.graphs import one_op


def floats(values):
    return np.asarray(values, np.float32)


def gaussians(shape, seed=0):
    generator = np.random.default_rng(seed)
    return floats(generator.normal(0, 2, shape)), floats(generator.lognormal(0, 2, shape))


def exact_max(mean1, variance1, mean2, variance2):
    """Clark's moments of the maximum, in the textbook form that only float64 can afford."""
    mean1, variance1, mean2, variance2 = (np.asarray(x, float) for x in (mean1, variance1, mean2, variance2))
    spread = np.sqrt(variance1 + variance2)
    a = (mean1 - mean2) / spread
    first, second, density = stats.norm.cdf(a), stats.norm.sf(a), stats.norm.pdf(a)
    mean = mean1 * first + mean2 * second + spread * density
    square = (variance1 + mean1**2) * first + (variance2 + mean2**2) * second
    return mean, square + (mean1 + mean2) * spread * density - mean**2


def assert_moments(got, expected, variance_scale):
    """Within two millionths of the input's spread, plus the rounding of the result itself."""
    for value, reference, scale in zip(got, expected, (np.sqrt(variance_scale), variance_scale), strict=True):
        assert value.shape == reference.shape
        assert_array_less(np.abs(value - reference), 2e-6 * (scale + np.abs(reference)))


@pytest.mark.parametrize(("alpha", "rate"), [(0.0, 0.0), (0.01, 0.2), (0.3, 0.5), (-0.5, 0.1), (1.5, 0.0)])
def test_relu_matches_the_integral(run, alpha, rate):
    variance = floats(np.geomspace(1e-3, 1e3, 57))
    mean = floats(np.linspace(-7, 7, 57) * np.sqrt(variance))

    def moment(power):
        def integrand(x):  # the two halves of the line at once, so that the kink is at an end
            above, below = (np.exp(-((x * side - a) ** 2) / 2) for side in (1, -1))
            return (x**power * above + (-alpha * x) ** power * below) / np.sqrt(2 * np.pi)

        std = np.sqrt(variance.astype(float))
        a = mean / std
        return integrate.quad_vec(integrand, 0, 20, epsabs=1e-11, epsrel=0)[0] * std**power

    expected = moment(1), moment(2) / (1 - rate) - moment(1) ** 2
    assert_moments(run("Relu", mean, variance, alpha=alpha, dropout=rate), expected, variance)


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 11), (2, 5, 3, 3), (3, 8193)])
def test_relu_at_odd_sizes(run, shape):
    mean, variance = gaussians(shape)
    got = run("Relu", mean, variance, alpha=0.0, dropout=0.0)
    assert_moments(got, exact_max(mean, variance, 0, 0), variance)


def test_gelu_matches_the_integrals_of_its_series(run):
    """E f(x), and (E f(x)·Hₖ)² / k! summed over the first two Hermite polynomials."""
    mean, variance = map(floats, np.meshgrid(np.linspace(-9, 9, 19), [0, 1e-3, 0.3, 1, 5, 40]))

    def integrand(z):
        x = mean + np.sqrt(variance.astype(float)) * z
        return np.multiply.outer([1, z, (z * z - 1) / np.sqrt(2)], x * stats.norm.cdf(x)) * stats.norm.pdf(z)

    average, linear, quadratic = integrate.quad_vec(integrand, -9, 9, epsabs=1e-9, epsrel=0)[0]
    assert_moments(run("Gelu", mean, variance), (average, linear**2 + quadratic**2), variance + 1)


def test_zero_variance_gives_the_plain_layers(run):
    mean = floats([0, -0.0, 1e-30, -1e-30, 1, -1, 3e12, -3e12] * 5)
    zero = np.zeros_like(mean)
    relu = run("Relu", mean, zero, alpha=0.25, dropout=0.0)
    assert_array_equal(relu, [np.where(mean > 0, mean, mean / 4), zero])
    assert_array_equal(run("Max", mean, zero, mean[::-1], zero), [np.maximum(mean, mean[::-1]), zero])


def test_far_from_the_kink_relu_is_linear(run):
    ratio, variance = np.meshgrid([-1e12, -1e4, -30, -6, 6, 30, 1e4, 1e12], [1e-30, 1e-6, 1, 1e8])
    mean, slope = floats(ratio * np.sqrt(variance)), np.where(ratio > 0, 1, 0.1)
    got = run("Relu", mean, floats(variance), alpha=0.1, dropout=0.0)
    assert_allclose(got, [slope * mean, slope**2 * variance], rtol=2e-5)


def test_variances_stay_finite_and_never_negative(run):
    generator = np.random.default_rng(1)
    means = floats(generator.choice([-1, 1], (2, 20000)) * 10 ** generator.uniform(-20, 15, (2, 20000)))
    variances = floats((means / 10 ** generator.uniform(-2, 2, means.shape)) ** 2)
    for mean, variance in (
        run("Relu", means[0], variances[0], alpha=0.0, dropout=0.0),
        run("Max", means[0], variances[0], means[1], variances[1]),
    ):
        assert np.isfinite([mean, variance]).all()
        assert variance.min() >= 0


def test_dropout_matches_the_two_outcomes(run):
    mean, variance = (x.astype(float) for x in gaussians((3, 37)))
    rate = 0.3

    def enumerated(variance):
        return (1 - rate) * (variance + mean**2) / (1 - rate) ** 2 - mean**2

    assert_allclose(run("Dropout", floats(mean), floats(variance), rate=rate), enumerated(variance), 1e-6)
    assert_allclose(run("FirstDropout", floats(mean), rate=rate), enumerated(0), 1e-6)


def test_max_matches_float64(run):
    first, second = gaussians((5, 1777), 1), gaussians((5, 1777), 2)
    assert_moments(run("Max", *first, *second), exact_max(*first, *second), first[1] + second[1])


def test_the_float64_max_matches_sampling():
    samples = np.random.default_rng(0).normal([0.5, -0.2], [1, 2], (400_000, 2)).max(1)
    assert_allclose(exact_max(0.5, 1, -0.2, 4), [samples.mean(), samples.var()], rtol=0.01)


@pytest.mark.parametrize("shape", [(1, 1, 2, 2), (2, 3, 7, 5), (1, 2, 3, 601), (3, 17, 28, 29)])
def test_max_pool_takes_rows_then_columns(run, shape):
    moments = gaussians(shape)
    cropped = [x[:, :, : shape[2] // 2 * 2, : shape[3] // 2 * 2] for x in moments]
    rows = exact_max(*(x[:, :, first::2] for first in (0, 1) for x in cropped))
    expected = exact_max(*(x[..., first::2] for first in (0, 1) for x in rows))
    spread = sum(cropped[1][:, :, y::2, x::2] for y in (0, 1) for x in (0, 1))
    assert_moments(run("MaxPool2x2", *moments), expected, spread + 1)


def test_a_mean_that_is_not_a_number_is_not_hidden(run):
    mean = floats([[np.nan, 1, 2], [-np.nan, 1, 2]])
    assert np.isnan(run("Relu", mean, np.ones_like(mean), alpha=0.0, dropout=0.0)[0][:, 0]).all()


def test_the_functions_pass_the_onnx_checker():
    image, keys = np.ones((2, 3, 4, 4), "f"), np.arange(2)
    for op, arrays, attributes in [
        ("Relu", [image] * 2, {"alpha": 0.0, "dropout": 0.1}),
        ("FirstDropout", [image], {"rate": 0.1}),
        ("MaxPool2x2", [image] * 2, {}),
        ("SampleDropout", [image, keys], {"rate": 0.1, "site": 0}),
        ("SampleNormal", [image, keys], {"site": 0}),
    ]:
        onnx.checker.check_model(one_op(op, arrays, **attributes)[0], full_check=True)
