"""The stages of calibration, each on data whose right answer is known."""

import numpy as np
import pytest
import torch

from ap2serve.errors import DataError
from ap2zoo.calibration.head import HeadInputs, initial_head, spread_logits
from ap2zoo.calibration.parts import divide
from ap2zoo.calibration.temperature import fit_temperature, temperatures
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


def test_few_images_with_no_error_barely_sharpen_the_answers():
    logits, labels = torch.tensor([0.97, 0.03]).log().expand(5000, 2)[..., None], torch.zeros(5000).long()
    few, many = (fit_temperature([(logits[:count], labels[:count])], SOFTMAX) for count in (100, 5000))
    assert few > 0.7 and many < 0.5


def test_if_one_method_needs_a_temperature_all_get_theirs():
    def logits(method):
        said = 0.98 if method == "ap1" else 0.87
        values = torch.tensor([said, 1 - said]).log().expand(50, 2)
        return [(values[..., None], torch.tensor([0] * 42 + [1] * 8))]

    ap1, ap2 = np.log([0.98 / 0.02, 0.87 / 0.13]) / np.log(42 / 8)
    expected = pytest.approx({"ap1": ap1, "ap2": ap2, "mc": ap2}, rel=0.01)
    assert temperatures(logits, SOFTMAX) == expected


@pytest.mark.parametrize(("classes", "tolerance"), [(4, 0.03), (1000, 0.12)])
def test_the_head_starts_from_the_samples_covariance(classes, tolerance):
    root = torch.randn(classes, 3) / 3**0.5
    samples = torch.randn(40, 100, 3) @ root.T
    inputs = HeadInputs(torch.zeros(40, classes), torch.ones(40, classes), torch.randn(40, 6))
    deviations = spread_logits(inputs, initial_head(inputs, samples))[1][0]
    truth = samples.flatten(0, 1).T.cov()
    assert (deviations @ deviations.T / deviations.shape[1] - truth).norm() < tolerance * truth.norm()


def test_identical_images_are_refused():
    with pytest.raises(DataError, match="alike"):
        divide(Pixels(np.zeros((100, 1, 2, 2), np.uint8), None))


def test_no_image_is_both_fitted_to_and_held_out():
    numbers = np.arange(200, dtype=np.uint8)
    fitting, held_out, _ = divide(Pixels(numbers.reshape(-1, 1, 1, 1), numbers % 4))
    assert sorted([*fitting.values.ravel(), *held_out.values.ravel()]) == numbers.tolist()
    np.testing.assert_array_equal(held_out.labels, held_out.values.ravel() % 4)
