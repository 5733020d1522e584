"""Each moment rule against numerical integration or seeded sampling, in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import integrate, stats

from ap2zoo.moments import affine, maxima, noise, pooling, softmax
from ap2zoo.moments.base import Moments

SAMPLES = 100_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gaussians(*shape):
    return Moments(torch.randn(shape).double(), torch.rand(shape).double() + 0.1)


def draw(x, count=SAMPLES):
    return x.mean + x.variance.sqrt() * torch.randn(count, *x.mean.shape[1:]).double()


def assert_matches_samples(found, samples):
    """Within five standard errors."""
    squares = (samples - samples.mean(0)).square()
    for value, draws in ((found.mean, samples), (found.variance, squares)):
        assert value.shape[1:] == draws.shape[1:]
        allowed = 5 * draws.std(0) / math.sqrt(len(draws))
        assert ((value[0] - draws.mean(0)).abs() <= allowed).all()


def scalar(mean, variance, dtype=torch.float64):
    return Moments(torch.tensor([mean], dtype=dtype), torch.tensor([variance], dtype=dtype))


def integrated(function, density, low, high, kink):
    def expect(g):
        return integrate.quad(lambda x: g(x) * density(x), low, high, points=[min(max(kink, low), high)])[0]

    mean = expect(function)
    return mean, expect(lambda x: (function(x) - mean) ** 2)


@pytest.mark.parametrize("alpha", [0.0, 0.01, 0.3, -0.5])
@pytest.mark.parametrize(("mean", "std"), [(0, 1), (1.5, 0.7), (-2, 1.3), (-5, 1), (40, 2), (0.001, 0.01)])
def test_leaky_relu_equals_the_integral(mean, std, alpha):
    density = stats.norm(mean, std).pdf
    expected = integrated(lambda x: max(x, alpha * x), density, mean - 10 * std, mean + 10 * std, 0)
    found = maxima.leaky_relu(scalar(mean, std**2), alpha)
    assert (found.mean.item(), found.variance.item()) == pytest.approx(expected, rel=1e-6, abs=1e-10)


@pytest.mark.parametrize(("a", "gain"), [(1e4, 1.0), (-1e4, 0.0), (-6.0, 0.0), (0.0, 0.5 - 0.5 / math.pi)])
def test_relu_variance_is_stable_in_float32(a, gain):
    variance = maxima.leaky_relu(scalar(a, 1.0, torch.float32)).variance.item()
    assert variance >= 0
    assert variance == pytest.approx(gain, abs=1e-6)


@pytest.mark.parametrize(("first", "second"), [((0, 1), (0, 1)), ((1, 0.5), (-0.5, 2)), ((3, 0.2), (0, 1))])
def test_maximum_equals_the_integral(first, second):
    x, y = stats.norm(*first), stats.norm(*second)
    expected = integrated(lambda t: t, lambda t: x.pdf(t) * y.cdf(t) + x.cdf(t) * y.pdf(t), -15, 15, first[0])
    found = maxima.maximum(scalar(first[0], first[1] ** 2), scalar(second[0], second[1] ** 2))
    assert (found.mean.item(), found.variance.item()) == pytest.approx(expected, rel=1e-6)


def test_linear_matches_sampling():
    x, weight, bias = gaussians(1, 7), torch.randn(3, 7).double(), torch.randn(3).double()
    assert_matches_samples(affine.linear(x, weight, bias), F.linear(draw(x), weight, bias))


@pytest.mark.parametrize("geometry", [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}])
def test_convolution_matches_sampling(geometry):
    x, bias = gaussians(1, 2, 5, 6), torch.randn(4).double()
    weight = torch.randn(4, 2 // geometry.get("groups", 1), 3, 2).double()
    found = affine.conv2d(x, weight, bias, **geometry)
    assert_matches_samples(found, F.conv2d(draw(x, 20_000), weight, bias, **geometry))


def test_factorised_convolution_is_exact_for_separable_weights():
    x = gaussians(2, 3, 6, 5)
    weight = (torch.randn(4, 3, 1, 1) * torch.randn(1, 3, 3, 3)).double()
    found = affine.conv2d(x, weight, None, factorised=True, stride=2, padding=1)
    torch.testing.assert_close(found.variance, F.conv2d(x.variance, weight.square(), stride=2, padding=1))


def test_batch_norm_matches_sampling():
    x, (centre, weight, bias), spread = (
        gaussians(1, 3, 2, 2),
        torch.randn(3, 3).double(),
        torch.rand(3).double(),
    )
    found = affine.batch_norm(x, centre, spread, weight, bias, eps=0.01)
    assert_matches_samples(found, F.batch_norm(draw(x), centre, spread, weight, bias, eps=0.01))


def test_batch_statistics_are_those_of_the_sampled_batch():
    x = gaussians(4, 3, 2, 2)
    samples = (x.mean + x.variance.sqrt() * torch.randn(20_000, 4, 3, 2, 2)).flatten(0, 1)
    expected = samples.mean((0, 2, 3)), samples.var((0, 2, 3))
    torch.testing.assert_close(affine.batch_statistics(x), expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("rate", [0.2, 0.7])
def test_dropout_matches_sampling(rate):
    x = gaussians(1, 6)
    assert_matches_samples(noise.dropout(x, rate), F.dropout(draw(x), rate))
    assert_matches_samples(noise.dropout(Moments(x.mean), rate), F.dropout(x.mean.expand(SAMPLES, -1), rate))


def test_channel_dropout_survives_average_pooling():
    mean = torch.rand(1, 3, 4, 4).double()
    found = pooling.avg_pool2d(noise.dropout(Moments(mean), 0.3, shared_by_pixels=True), (4, 4), (4, 4))
    assert_matches_samples(found, F.avg_pool2d(F.dropout2d(mean.expand(20_000, -1, -1, -1), 0.3), 4))


WINDOWS = [
    {"kernel_size": (2, 2), "stride": (2, 2)},
    {"kernel_size": (3, 3), "stride": (2, 2), "padding": (1, 1)},
    {"kernel_size": (2, 3), "stride": (2, 2), "ceil_mode": True},
]


@pytest.mark.parametrize("kernel", [(1, 2), (2, 1)])
def test_max_pooling_of_two_matches_sampling(kernel):
    x = gaussians(1, 1, 5, 3)
    assert_matches_samples(pooling.max_pool2d(x, kernel, kernel), F.max_pool2d(draw(x), kernel))


@pytest.mark.parametrize("window", WINDOWS)
def test_max_pooling_of_more_is_close_to_sampling(window):
    """The tree takes each partial maximum for a Gaussian, which it is not, so only closeness can be asked."""
    x = gaussians(1, 1, 5, 6)
    found, samples = pooling.max_pool2d(x, **window), F.max_pool2d(draw(x), **window)
    assert ((found.mean[0] - samples.mean(0)).abs() < 0.1 * samples.std(0)).all()
    torch.testing.assert_close(found.variance[0].sqrt(), samples.std(0), rtol=0.15, atol=0)


@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize("window", WINDOWS)
def test_average_pooling_matches_sampling(window, count_include_pad):
    x, window = gaussians(1, 1, 5, 6), {**window, "count_include_pad": count_include_pad}
    assert_matches_samples(pooling.avg_pool2d(x, **window), F.avg_pool2d(draw(x, 40_000), **window))


LOGITS = Moments(torch.tensor([[2.0, 1.0, 0.0]]).double(), torch.tensor([[4.0, 0.5, 0.1]]).double())


def test_closed_form_softmax_halves_the_plain_error_and_ignores_a_shift():
    found = softmax.log_softmax(LOGITS).exp()
    truth = draw(LOGITS).softmax(1).mean(0)
    assert (found[0] - truth).abs().max() < (LOGITS.mean[0].softmax(0) - truth).abs().max() / 2
    torch.testing.assert_close(softmax.log_softmax(LOGITS._replace(mean=LOGITS.mean + 10)).exp(), found)
    assert found.sum().item() == pytest.approx(1)


def test_closed_form_softmax_of_two_classes_is_the_logistic_integral():
    """(16): the margin plus the softmax's own logistic noise is taken to be logistic."""
    found = softmax.log_softmax(Moments(torch.tensor([1.5, 0.0]), torch.tensor([2.0, 1.0]))).exp()
    assert found[0].item() == pytest.approx(
        stats.logistic(1.5, math.sqrt(3 / stats.logistic.var() + 1)).sf(0)
    )


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_softmax_quadrature_matches_sampling(temperature):
    deviations = LOGITS.variance.sqrt()[..., None] * softmax.normal_points(3)
    found = softmax.softmax_moments(LOGITS.mean, deviations, torch.tensor([temperature]))
    samples = (draw(LOGITS, 400_000) / temperature).softmax(1).numpy()
    entropy = stats.entropy(samples.mean(0))
    expected = samples.mean(0), samples.var(0), entropy, entropy - stats.entropy(samples, axis=1).mean()
    for value, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(value[0], truth, atol=0.008)


def _fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


WEIGHT, KERNEL, BIAS = _fixed(2, 4), _fixed(2, 2, 3, 3), _fixed(2)
NORM = (BIAS, BIAS.square() + 0.5, -BIAS, BIAS)

# name -> (rule, plain layer), on tensors shaped (1, 2, 4, 4)
LAYERS = {
    "linear": (
        lambda x: affine.linear(x, WEIGHT.to(x.mean), None),
        lambda x: F.linear(x, WEIGHT.to(x)),
    ),
    "conv": (
        lambda x: affine.conv2d(x, KERNEL.to(x.mean), BIAS.to(x.mean)),
        lambda x: F.conv2d(x, KERNEL.to(x), BIAS.to(x)),
    ),
    "batch norm": (
        lambda x: affine.batch_norm(x, *(t.to(x.mean) for t in NORM), eps=1e-5),
        lambda x: F.batch_norm(x, *(t.to(x) for t in NORM)),
    ),
    "dropout": (lambda x: noise.dropout(x, 0.3), lambda x: x),
    "relu": (maxima.leaky_relu, F.relu),
    "leaky relu": (lambda x: maxima.leaky_relu(x, 0.1), lambda x: F.leaky_relu(x, 0.1)),
    "max pool": (lambda x: pooling.max_pool2d(x, (2, 2), (2, 2)), lambda x: F.max_pool2d(x, 2)),
    "padded max pool": (lambda x: pooling.max_pool2d(x, **WINDOWS[1]), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "average pool": (lambda x: pooling.avg_pool2d(x, (2, 2), (2, 2)), lambda x: F.avg_pool2d(x, 2)),
    "softmax": (lambda x: Moments(softmax.log_softmax(x).exp(), x.variance), lambda x: x.softmax(-1)),
}
MEANS = arrays(np.float32, (1, 2, 4, 4), elements=st.floats(-1e4, 1e4, width=32))
VARIANCES = arrays(np.float32, (1, 2, 4, 4), elements=st.floats(0, 1e6, width=32))
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients(name):
    mean, variance = (part.requires_grad_() for part in gaussians(1, 2, 4, 4)[:2])
    assert torch.autograd.gradcheck(lambda m, v: LAYERS[name][0](Moments(m, v))[:2], (mean, variance))


@pytest.mark.parametrize("name", LAYERS)
@quick
@given(MEANS, VARIANCES)
def test_values_and_gradients_are_finite_and_variances_never_negative(name, mean, variance):
    x = Moments(torch.tensor(mean, requires_grad=True), torch.tensor(variance, requires_grad=True))
    found = LAYERS[name][0](x)
    gradients = torch.autograd.grad(found.mean.sum() + found.variance.sum(), x[:2])
    assert all(values.isfinite().all() for values in (*found[:2], *gradients))
    assert (found.variance >= 0).all()


@pytest.mark.parametrize("name", LAYERS)
@quick
@given(MEANS)
def test_zero_variance_gives_the_plain_layer(name, mean):
    rule, plain = LAYERS[name]
    mean = torch.tensor(mean).double()
    found = rule(Moments(mean, torch.zeros_like(mean)))
    torch.testing.assert_close(found.mean, plain(mean))
    torch.testing.assert_close(rule(Moments(mean)).mean, plain(mean))
    assert name == "dropout" or not found.variance.any()


def test_the_training_softmax_of_a_thousand_classes_agrees_with_samples():
    """The pairwise form has a divergence of 0.2 here, which is more than the plain softmax's."""
    torch.manual_seed(0)
    mean, variance = 3 * torch.randn(4, 1000), 1 + 2 * torch.rand(4, 1000)
    mean[:, 0], variance[:, 1] = 10, 0
    truth = (mean + variance.sqrt() * torch.randn(2000, 4, 1000)).softmax(2).mean(0)
    found = softmax.log_softmax(Moments(mean, variance.requires_grad_()))
    assert (truth * (truth.log() - found)).sum(1).mean() < 0.02
    found[:, 0].sum().backward()
    assert variance.grad.isfinite().all()
    assert (variance.grad[:, 2:].sum(1) < 0).all()  # noisier rivals take from the likeliest class
