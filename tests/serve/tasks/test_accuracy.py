"""The accuracy estimate on made-up traffic, whose right answer can be worked out by hand."""

import numpy as np
import pytest

from ap2serve.promises.accuracy import AccuracyFit, Traffic, estimate_accuracy, signs

FIT = AccuracyFit(
    confidences={}, accuracies=[0.9, 0.7], counts=[500, 500], shortfall_slope=0.5, collapse_slope=0.4
)


def traffic(classes, shortfall=0.0, unfamiliar=False):
    spread = np.resize([0.1, 0.1, -0.1, -0.1], len(classes))
    return Traffic(np.array(classes), shortfall + spread, np.full(len(classes), unfamiliar))


@pytest.mark.parametrize(
    ("seen", "estimated", "baseline"),
    [
        (traffic([0, 1] * 500), 0.8, 0.8),
        (traffic([0, 1] * 500, 0.2), 0.8 - 0.5 * 0.2, 0.8),
        (traffic([1] * 1000), 0.7, 0.7),
        (traffic([1] * 1000, 0.01), 0.7 - 0.5 * 0.01, 0.7 - 0.5 * 0.01),
        (traffic([1] * 1000, 0.1), 0.7 - 0.5 * 0.1 - 0.4 * 0.5**0.5, 0.7),
        (traffic([1] * 1000, unfamiliar=True), 0.7 - 0.4 * 0.5**0.5, 0.7),
        (traffic([1] * 1000, 0.9), 0.35, 0.7),
    ],
)
def test_a_changed_mix_counts_only_beside_other_evidence(seen, estimated, baseline):
    assert estimate_accuracy(FIT, seen) == pytest.approx((estimated, baseline), abs=1e-3)


def test_a_class_that_few_images_calibrated_raises_no_alert_by_itself():
    """With five images, its usual confidence is often too high by chance."""
    random, gaps = np.random.default_rng(0), []
    fit = AccuracyFit(confidences={}, accuracies=[0.8] * 10, counts=[5] * 10)
    for _ in range(200):
        usual, confidences = random.normal(0.7, 0.2, 5).mean(), random.normal(0.7, 0.2, 1000)
        found = estimate_accuracy(fit, Traffic(np.zeros(1000, int), usual - confidences, np.zeros(1000)))
        gaps.append(found.baseline - found.estimated)
    assert np.mean(np.array(gaps) > 0.05) <= 0.02


def test_two_samples_of_a_thousand_classes_are_the_same_mix():
    random = np.random.default_rng(0)
    counts = np.bincount(random.integers(1000, size=600), minlength=1000).tolist()
    fit = AccuracyFit(confidences={}, accuracies=[0.8] * 1000, counts=counts)
    assert signs(fit, traffic(random.integers(1000, size=200), 0.2)).collapse < 0.03
