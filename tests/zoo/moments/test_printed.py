"""The paper's printed approximations and the correlated maximum, against integration or sampling."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import nn

from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_moments
from ap2zoo.moments import categorical, pooling, printed, softmax
from ap2zoo.moments.base import Moments
from ap2zoo.ops.maxout import correlated_maximum
from benchmarks.formulas import one_shot_normal_mean
from tests.zoo.moments.test_moments import integrated, scalar


def units(means, variances):
    return Moments(torch.tensor([means]).double(), torch.tensor([variances]).double())


def logistic(mean, variance):
    return stats.logistic(mean, math.sqrt(variance * 3) / math.pi)


@pytest.mark.parametrize(("mean", "variance"), [(0.3, 1), (-2, 0.5), (1, 9)])
def test_a_step_is_exact_for_the_distribution_that_it_assumes(mean, variance):
    for paper, density in ((False, stats.norm(mean, variance**0.5)), (True, logistic(mean, variance))):
        found = categorical.heaviside(scalar(mean, variance), paper=paper)
        expected = density.sf(0), density.sf(0) * density.cdf(0)
        assert (found.mean.item(), found.variance.item()) == pytest.approx(expected, abs=1e-7)
    assert categorical.logistic_sigmoid_mean(scalar(mean, variance)).item() == pytest.approx(
        stats.norm(mean, variance**0.5).expect(special.expit), abs=0.023
    )


@pytest.mark.parametrize("at_zero", [0, 0.5, 1])
def test_a_step_of_an_exact_zero_is_torch_s(at_zero):
    assert categorical.heaviside(scalar(0, 0), at_zero).mean.item() == pytest.approx(at_zero)


@pytest.mark.parametrize("alpha", [0, 0.2])
@pytest.mark.parametrize("mean", [0, 0.7, -3, 5])
def test_the_shortcut_for_leaky_relu_has_the_exact_mean_and_too_much_variance(mean, alpha):
    expected = integrated(lambda x: max(x, alpha * x), stats.norm(mean).pdf, -15, 15, 0)
    found = printed.shortcut_leaky_relu(scalar(mean, 1), alpha)
    assert found.mean.item() == pytest.approx(expected[0])
    assert found.variance.item() == pytest.approx(alpha**2 + (1 - alpha**2) * special.expit(mean / 0.3758))
    assert -0.001 < found.variance.item() - expected[1] < 0.24


@pytest.mark.parametrize("paper", [False, True])
def test_argmax_of_two_is_a_step_of_their_difference_whatever_is_added_to_both(paper):
    for shift in (0, 10):
        found = categorical.argmax(units([1 + shift, shift - 0.5], [2, 0.5]), 1, paper=paper)
        assert found.mean[0, 0].item() == pytest.approx(logistic(1.5, 2.5).sf(0))


@pytest.mark.parametrize("paper", [False, True])
def test_softmax_follows_sampling_whatever_is_added_to_all_logits(paper):
    x = units([2, 1, 0], [4, 0.5, 0.1])
    noise = torch.randn(50_000, 3, generator=torch.Generator().manual_seed(0))
    samples = (x.mean + x.variance.sqrt() * noise).softmax(1)
    shifted = x._replace(mean=x.mean + 10)
    inner = categorical.softmax(shifted, 1, paper=paper)
    np.testing.assert_allclose(softmax.log_softmax(shifted, paper=paper).exp(), inner.mean)
    np.testing.assert_allclose(inner.mean[0], samples.mean(0), atol=0.035)
    np.testing.assert_allclose(inner.variance[0].sqrt(), samples.std(0), atol=0.04)


def test_the_linear_softmax_is_the_printed_one_for_centred_logits():
    means, variances = np.array([1.5, -0.5, -1]), np.array([4, 0.5, 0.1])
    noisy = variances + math.pi**2 / 6
    a = means / np.sqrt((noisy + (3 * noisy.mean() - noisy) / 2) / (math.pi**2 / 3))
    found = softmax.log_softmax(units(means.tolist(), variances.tolist()), paper=True)
    np.testing.assert_allclose(found[0], special.log_softmax(a), rtol=1e-6)


@pytest.mark.parametrize("count", [2, 4, 9])
def test_the_one_shot_maximum_has_the_moments_of_the_tail_that_it_stands_on(count):
    """Appendix A takes a unit to win where it lies in its top 1/n. (21) is a close bound on its variance."""
    x = units([0.0] * count, [1.0] * count)
    tail = {"lb": logistic(0, 1).isf(1 / count), "conditional": True}
    mean = logistic(0, 1).expect(lambda t: t, **tail)
    found = printed.one_shot_maximum(x, 1)
    assert found.mean.item() == pytest.approx(mean, rel=1e-5)
    assert 0.999 < found.variance.item() / logistic(0, 1).expect(lambda t: (t - mean) ** 2, **tail) < 1.15
    normal_mean = stats.truncnorm(stats.norm.isf(1 / count), np.inf).mean()
    assert one_shot_normal_mean(x, 1).item() == pytest.approx(normal_mean, rel=1e-5)


def test_one_shot_pooling_takes_each_window_and_none_of_the_padding():
    random = torch.Generator().manual_seed(0)
    x = Moments(torch.randn(2, 3, 5, 4, generator=random) - 3, torch.rand(2, 3, 5, 4, generator=random))
    found = pooling.max_pool2d(x, [3, 2], [2, 2], [1, 0], paper=True)
    for row, rows in enumerate((slice(0, 2), slice(1, 4), slice(3, 5))):
        expected = printed.one_shot_maximum(Moments(*(part[:, :, rows, 2:].flatten(2) for part in x[:2])), 2)
        torch.testing.assert_close(
            [part[:, :, row, 1] for part in found[:2]], expected[:2], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("correlation", [-0.9, 0, 0.6, 0.99])
def test_the_maximum_of_two_correlated_units_equals_the_integral(correlation):
    first, second, rest = stats.norm(0.5, 1), stats.norm(0, 2), math.sqrt(1 - correlation**2)

    def density(t):
        """One unit is at t, and the other below it."""
        a, b = t - 0.5, t / 2
        return first.pdf(t) * special.ndtr((b - correlation * a) / rest) + second.pdf(t) * special.ndtr(
            (a - correlation * b) / rest
        )

    t = np.linspace(-15, 15, 20_001)
    mean, square = (integrate.trapezoid(t**power * density(t), t) for power in (1, 2))
    found, _ = correlated_maximum(scalar(0.5, 1), scalar(0, 4), torch.tensor(2 * correlation))
    assert (found.mean.item(), found.variance.item()) == pytest.approx((mean, square - mean**2), rel=1e-5)


def test_the_paper_setting_reaches_each_layer_and_takes_pixels_as_independent():
    model = nn.Sequential(
        nn.Dropout2d(0.5), nn.LeakyReLU(0.1), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten()
    )
    network, x = trace(model, (2, 4, 4)), torch.randn(1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    found = run_moments(replace(network, paper=True), {INPUT: Moments(x)})[network.output.name]
    pooled = pooling.max_pool2d(
        printed.shortcut_leaky_relu(Moments(x, x**2), 0.1), [2, 2], [2, 2], paper=True
    )
    torch.testing.assert_close(found[:2], (pooled.mean.mean((2, 3)), pooled.variance.mean((2, 3)) / 4))
