"""The metrics against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from ap2serve.promises.scores import Scores
from ap2zoo.calibration.statistics import shares_below
from ap2zoo.evaluation import fidelity, metrics


def cases():
    random = np.random.default_rng(0)
    probabilities = random.dirichlet([0.4] * 4, 500)
    labels = np.array([random.choice(4, p=row) for row in probabilities])
    certain = np.eye(4)[random.integers(4, size=500)]  # confidences of exactly 0 and 1, right and wrong
    mixed = np.where(random.random((500, 1)) < 0.3, certain, probabilities)
    return [(probabilities, labels), (certain, labels), (mixed, labels), (np.eye(4)[labels], labels)]


@pytest.mark.parametrize(("probabilities", "labels"), cases())
def test_quality_equals_scikit_learn(probabilities, labels):
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == labels
    hit_rate, mean_confidence = calibration_curve(correct, confidence, n_bins=15, pos_label=True)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    found = metrics.Judged(probabilities, labels).quality()
    assert {key: found[key] for key in ("accuracy", "nll", "brier", "ece")} == pytest.approx(
        {
            "accuracy": sk.accuracy_score(labels, probabilities.argmax(1)),
            "nll": sk.log_loss(labels, probabilities),
            "brier": sk.brier_score_loss(labels, probabilities),
            "ece": np.average(np.abs(hit_rate - mean_confidence), weights=counts[counts > 0]),
        }
    )


def test_reliability_keeps_confidences_of_zero_and_one():
    confidence, correct = np.array([0, 0, 0.2, 0.5, 1, 1]), np.array([0, 1, 0, 1, 1, 0], bool)
    bins = metrics.reliability(confidence, correct)
    np.testing.assert_allclose(
        [bins.accuracy, bins.confidence], calibration_curve(correct, confidence, n_bins=15)
    )
    assert bins.share.sum() == pytest.approx(1)


@pytest.mark.parametrize(("probabilities", "labels"), cases())
def test_risk_is_one_minus_the_precision_at_each_threshold(probabilities, labels):
    confidence = probabilities.max(1)
    precision, _, thresholds = sk.precision_recall_curve(probabilities.argmax(1) == labels, confidence)
    answered = (confidence >= thresholds[:, None]).sum(1)
    np.testing.assert_allclose(
        metrics.Judged(probabilities, labels).risks()[answered - 1], 1 - precision[:-1], atol=1e-12
    )


def test_auroc_counts_ties_as_scikit_learn_does():
    random = np.random.default_rng(0)
    familiar, strange = random.random(200).round(1), (random.random(90) + 0.4).clip(0, 1).round(1)
    expected = sk.roc_auc_score([0] * 200 + [1] * 90, [*familiar, *strange])
    assert shares_below(strange, familiar).mean() == pytest.approx(expected)


def test_distance_from_a_reference():
    found, truth = np.array([[0.5, 0.5], [0.9, 0.1]]), np.array([[0.6, 0.4], [1.0, 0.0]])
    scores = Scores(found, found, found[:, 0], variances=np.full((2, 2), 0.09))
    reference = Scores(truth, truth, truth[:, 0], variances=np.full((2, 2), 0.04))
    expected = {"kl": special.rel_entr(truth, found).sum(1).mean(), "std": 0.5}
    assert fidelity.errors(scores, reference) == pytest.approx(expected)


@pytest.mark.parametrize(("error", "samples", "bound"), [(1 / 50, 50, ""), (1, 10, "<"), (0, 100, ">")])
def test_equivalent_samples_interpolate_and_never_extrapolate(error, samples, bound):
    distance = fidelity.equivalent_samples(error, [10, 30, 100], [1 / 10, 1 / 30, 1 / 100])
    assert (distance.samples, distance.bound) == (pytest.approx(samples), bound)
