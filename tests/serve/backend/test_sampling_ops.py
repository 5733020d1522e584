"""The sampling ops: the same draws everywhere, and draws that behave as independent ones do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from ap2serve.backend.sessions import Session
from tests.serve.backend.graphs import one_op

KEYS = np.array([0, 1, -1, 2**63 - 1, -(2**63)])


def by_definition(cpu, op, *arrays, **attributes):
    model, feeds = one_op(op, arrays, **attributes)
    return Session(model, cpu, native=False).run(feeds)[0]


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 37), (5, 3, 1, 1), (5, 7, 19, 23)])
def test_draws_are_those_of_the_function(run, cpu, shape):
    x = np.random.default_rng(0).normal(size=shape).astype("f")
    expected = by_definition(cpu, "SampleDropout", x, KEYS, rate=0.3, site=4)
    assert_array_equal(run("SampleDropout", x, KEYS, rate=0.3, site=4), expected)
    expected = by_definition(cpu, "SampleNormal", x, KEYS, site=4)
    assert_allclose(run("SampleNormal", x, KEYS, site=4), expected, atol=1e-5)


def test_the_hash_is_the_documented_one(run):
    """Bundles store sampled outputs, so the hash can never change."""

    def mixed(x, addends, bits):
        for addend in addends:
            x = ((x + (x >> bits // 2)) ** 2 + addend) % 2**bits
        return x

    def draw(key, site, index):
        plain = (key * 0x9E3779B97F4A7C15 + 0xBF58476D1CE4E5B9) % 2**64
        stream = mixed(plain, [plain + site * 0xBF58476D1CE4E5B9, plain] * 2, 64)
        start = (index * 0x9E3779B9 + (stream >> 32)) % 2**32
        salted = start + stream + (stream >> 32)
        return mixed(start, [salted, start, salted], 32) >> 8

    expected = [[4 * (draw(int(key), 3, index) >= 0.75 * 2**24) for index in range(99)] for key in KEYS]
    assert_array_equal(run("SampleDropout", np.ones((5, 99), "f"), KEYS, rate=0.75, site=3), expected)


def test_a_row_depends_on_its_key_alone(run):
    x = np.ones((5, 301), "f")
    together = run("SampleDropout", x, KEYS, rate=0.5, site=0)
    assert_array_equal(run("SampleDropout", x[:2], KEYS[[3, 1]], rate=0.5, site=0), together[[3, 1]])


def test_rate_zero_changes_nothing(run):
    x = np.random.default_rng(0).normal(size=(5, 999)).astype("f")
    assert_array_equal(run("SampleDropout", x, KEYS, rate=0.0, site=0), x)


@pytest.mark.parametrize("shift", [0, 28, 56])
def test_masks_are_unbiased_and_uncorrelated(cpu, shift):
    keys, ones = np.arange(256) << shift, np.ones((256, 1024), "f")
    first, second = (
        (by_definition(cpu, "SampleDropout", ones, keys, rate=0.2, site=site) - 1) / 0.5 for site in (0, 1)
    )
    # For independent masks, each of these is a standard normal: the bias, and the correlation at
    # every distance between keys and between elements, within a site and across two.
    spectra = np.fft.rfft2([first, second])
    within, across = np.fft.irfft2(spectra * spectra[0].conj()) / np.sqrt(first.size)
    assert abs(first.sum() / np.sqrt(first.size)) < 4
    for scores in (within.ravel()[1:], across):
        assert np.abs(scores).max() < 5.8
        assert scores.std() == pytest.approx(1, abs=0.02)


def test_noise_is_standard_normal(run):
    noise = run("SampleNormal", np.zeros((50, 2001), "f"), np.arange(50), site=1)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    assert stats.pearsonr(noise[:, 1:].ravel() ** 2, noise[:, :-1].ravel() ** 2).pvalue > 0.001
