"""The last-layer posterior, against the formula written out in full and against sampled weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar

from ap2zoo.calibration.posterior import curvature, widest_harmless
from ap2zoo.ir.op import OPS, Layer
from ap2zoo.ir.run import TorchSampler
from ap2zoo.moments.base import Moments
from ap2zoo.tasks.classification import SOFTMAX


def problem(images, width, classes):
    torch.manual_seed(0)
    features = (torch.randn(images + 200, width) * torch.linspace(0.2, 2, width)).relu()
    weight = torch.randn(classes, width) * 2 / width**0.5
    return features[:images], features[:images] @ weight.T, features[images:]


def variances(weights, features):
    layer, logits = (
        Layer({"pools": False}, weights, (), 0),
        torch.zeros(len(features), len(weights["mixing"])),
    )
    return OPS["posterior"].moments(layer, Moments(logits), Moments(features)).variance


def kronecker_hessian(features, logits):
    phi, p = F.pad(features, (0, 1), value=1).double(), logits.double().softmax(1)
    return torch.kron(sum(torch.diag(row) - torch.outer(row, row) for row in p), phi.T @ phi / len(phi))


def test_variances_and_samples_are_those_of_the_inverted_hessian():
    features, logits, new = problem(2000, 5, 3)
    weights, new = curvature(features, logits, SOFTMAX).weights(precision=2.0), new[:4]
    covariance = torch.linalg.inv(kronecker_hessian(features, logits) + 2.0 * torch.eye(18))
    centring = torch.eye(3, dtype=torch.float64) - 1 / 3  # a softmax ignores the logits' mean
    jacobians = torch.stack([torch.kron(centring, phi[None]) for phi in F.pad(new, (0, 1), value=1).double()])
    expected = jacobians @ covariance @ jacobians.mT
    np.testing.assert_allclose(variances(weights, new), expected.diagonal(0, 1, 2), rtol=2e-3)
    layer, rows = Layer({"pools": False}, weights, (3,), 0), new[:1].expand(40_000, -1)
    samples = OPS["posterior"].sample(layer, TorchSampler(), torch.zeros(len(rows), 3), rows)
    np.testing.assert_allclose(samples.T.cov(), expected[0], atol=0.03 * expected[0].max())


def test_the_prior_maximises_the_marginal_likelihood():
    features, logits, _ = problem(2000, 5, 3)
    hessian, squared_weights = kronecker_hessian(features, logits), 40.0

    def minus_log_evidence(precision):
        return precision * squared_weights + float((torch.eye(18) + hessian / precision).logdet())

    best = minimize_scalar(minus_log_evidence, bounds=(1e-3, 100), method="bounded").x
    assert curvature(features, logits, SOFTMAX).prior_precision(squared_weights, 1) == pytest.approx(
        best, rel=2e-3
    )


def test_with_fewer_images_than_features_or_classes_new_images_get_like_variances():
    features, logits, new = problem(120, 400, 300)
    weights = curvature(features, logits, SOFTMAX).weights(precision=1e-3)
    assert variances(weights, new).mean() / variances(weights, features).mean() < 1.5


def test_noise_that_favours_classes_which_never_occur_costs_little_nll():
    torch.manual_seed(0)
    features = torch.randn(1600, 40)
    logits = features @ torch.randn(40, 100) / 5 - 3.0 * (torch.arange(100) >= 5)
    labels = torch.multinomial(logits[:, :5].softmax(1), 1)[:, 0]
    weights = widest_harmless(features[:600], logits[:600], labels[:600], 200.0, SOFTMAX, seed=0)
    layer, rows = Layer({"pools": False}, weights, (100,), 0), torch.arange(600, 1600).repeat_interleave(100)
    samples = (
        OPS["posterior"].sample(layer, TorchSampler(), logits[rows], features[rows]).view(1000, 100, 100)
    )
    noisy, plain = (
        min(F.nll_loss((each / t).softmax(2).mean(1).log(), labels[600:]) for t in np.arange(0.5, 1.1, 0.05))
        for each in (samples, logits[600:, None])
    )
    assert 0 < noisy - plain < 0.007
