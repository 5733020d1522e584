"""Novelty's distances against scipy's, and what their sum flags."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from ap2zoo.calibration.mahalanobis import fit_absolute, fit_relative
from ap2zoo.calibration.novelty import Features, distance, fit_novelty, novelty_of, quantiles_of
from benchmarks.ranking import auroc


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_absolute_distance_is_the_mahalanobis_distance_of_logarithms():
    root, centres = torch.cat([torch.eye(12), 3 * torch.randn(12, 2)], 1), 8 * torch.randn(3, 12)
    classes = torch.arange(6000) % 3
    fitted, new = (((centres[classes] + torch.randn(6000, 14) @ root.T) / 30).exp() for _ in range(2))
    truth = cdist(30 * new.log(), centres, "mahalanobis", VI=np.linalg.inv(root @ root.T)).min(1)
    assert np.corrcoef(fit_absolute(fitted, classes).distance(new), truth**2)[0, 1] > 0.9


def test_the_relative_distance_is_the_difference_of_two_whole_ones():
    classes = torch.tensor([0, 0, 0, 1, 1, 2]).repeat(100)
    fitted, new = 2 * torch.rand(3, 9)[classes] + torch.randn(600, 9) @ torch.rand(9, 9), torch.randn(50, 9)
    x, y = (torch.nn.functional.normalize(part).double().numpy() for part in (fitted, new))
    centres = np.stack([x[classes == k].mean(0) for k in range(3)])
    within, total = np.cov(x - centres[classes], rowvar=False, ddof=0), np.cov(x, rowvar=False, ddof=0)
    ridge = 0.1 * within.diagonal().mean() * np.eye(9)
    nearest = cdist(y, centres, "mahalanobis", VI=np.linalg.inv(within + ridge)).min(1)
    overall = cdist(y, [x.mean(0)], "mahalanobis", VI=np.linalg.inv(total + ridge))[:, 0]
    found = fit_relative(fitted, classes).times(3).distance(7 * new)
    np.testing.assert_allclose(found, 3 * (nearest**2 - overall**2), rtol=1e-3, atol=1e-2)


def images_near(centres, means):
    """Most features say nothing of the class, and the logits are those of the true model."""
    last = means + torch.randn(means.shape)
    layers = torch.cat([torch.randn(len(last), 40), last], 1) / 30
    return Features(layers.exp(), last, last @ centres.T - centres.square().sum(1) / 2)


def test_one_familiar_image_in_a_hundred_is_flagged_and_a_class_between_two_others_stands_out():
    centres = 4 * torch.eye(8)[:4]
    fitted, familiar = (images_near(centres, centres.repeat(1500, 1)) for _ in range(2))
    between = images_near(centres, centres[:2].mean(0).repeat(1000, 1))
    novelty, distances = fit_novelty(fitted)
    usual = distance(familiar, novelty)
    assert (novelty_of(usual, quantiles_of(distances)) > 0.99).mean() == pytest.approx(0.01, abs=0.004)
    alone = auroc(*(novelty.absolute.distance(part.layers).numpy() for part in (familiar, between)))
    assert auroc(usual.numpy(), distance(between, novelty).numpy()) > alone + 0.08


@pytest.mark.parametrize("classes", [1, 20, 1000])
def test_forty_images_do_for_any_number_of_predicted_classes(classes):
    features = 5 * torch.rand(20, 30)[torch.arange(40) // 2] + torch.rand(40, 30)
    logits = torch.cat([torch.rand(40, classes), -torch.ones(40, 1)], 1)
    novelty, distances = fit_novelty(Features(features, features, logits))
    strange = 20 + torch.rand(10, 30)
    assert (distance(Features(strange, strange, logits[:10]), novelty) > distances.max()).all()
