"""The stages of calibration, each on data whose right answer is known."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from ap2serve.errors import DataError
from ap2zoo.calibration.head import HeadInputs, initial_head, spread_logits
from ap2zoo.calibration.novelty import distance, fit_novelty
from ap2zoo.calibration.parts import divide
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.data.images import Pixels
from ap2zoo.tasks.classification import SOFTMAX


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("true", "fitted"), [(1.7, 1.7), (0.55, 0.55), (20, 4)])
def test_the_temperature_is_recovered_within_its_bounds(true, fitted):
    logits = 3 * torch.randn(20_000, 5)
    labels = torch.multinomial((logits / true).softmax(1), 1)[:, 0]
    assert fit_temperature([(logits[..., None], labels)], SOFTMAX) == pytest.approx(fitted, rel=0.03)


def test_a_temperature_that_barely_helps_is_dropped():
    logits = torch.tensor([0.8, 0.2]).log().expand(50, 2)
    assert fit_temperature([(logits[..., None], torch.tensor([0] * 42 + [1] * 8))], SOFTMAX) == 1


@pytest.mark.parametrize(("classes", "tolerance"), [(4, 0.03), (1000, 0.12)])
def test_the_head_starts_from_the_samples_covariance(classes, tolerance):
    root = torch.randn(classes, 3) / 3**0.5
    samples = torch.randn(40, 100, 3) @ root.T
    inputs = HeadInputs(torch.zeros(40, classes), torch.ones(40, classes), torch.randn(40, 6))
    deviations = spread_logits(inputs, initial_head(inputs, samples))[1][0]
    truth = samples.flatten(0, 1).T.cov()
    assert (deviations @ deviations.T / deviations.shape[1] - truth).norm() < tolerance * truth.norm()


def test_novelty_is_the_mahalanobis_distance_of_logarithms_and_flags_one_familiar_image_in_a_hundred():
    root, centres = torch.cat([torch.eye(12), 3 * torch.randn(12, 2)], 1), 8 * torch.randn(3, 12)

    def familiar(count):
        classes = torch.arange(count) % 3
        return ((centres[classes] + torch.randn(count, 14) @ root.T) / 30).exp(), classes

    novelty, quantiles = fit_novelty(*familiar(6000))
    features = familiar(6000)[0]
    found = distance(features, novelty).numpy()
    truth = cdist(30 * features.log(), centres, "mahalanobis", VI=np.linalg.inv(root @ root.T)).min(1)
    assert np.corrcoef(found, truth**2)[0, 1] > 0.9
    assert np.mean(np.interp(found, quantiles, np.linspace(0, 1, len(quantiles))) > 0.99) == pytest.approx(
        0.01, abs=0.004
    )


def test_novelty_works_with_two_images_a_class():
    classes = torch.arange(40) // 2
    novelty, quantiles = fit_novelty(5 * torch.rand(20, 30)[classes] + torch.rand(40, 30), classes)
    assert (distance(20 + torch.rand(10, 30), novelty) > quantiles[-1]).all()


def test_identical_images_are_refused():
    with pytest.raises(DataError, match="alike"):
        divide(Pixels(np.zeros((100, 1, 2, 2), np.uint8), None), list("ab"))


def test_no_image_is_both_fitted_to_and_held_out():
    numbers = np.arange(200, dtype=np.uint8)
    fitting, held_out = divide(Pixels(numbers.reshape(-1, 1, 1, 1), numbers % 4), list("abcd"))
    assert sorted([*fitting.values.ravel(), *held_out.values.ravel()]) == numbers.tolist()
    np.testing.assert_array_equal(held_out.labels, held_out.values.ravel() % 4)
