"""Multi-label models, against torch's own sigmoids, sampling and scikit-learn's worked examples."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2serve import Predictor
from ap2serve.errors import Ap2Error
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.fidelity import errors
from ap2zoo.frontends.inputs import preprocessing_for
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.frontends.source import Source
from ap2zoo.moments.base import Moments
from ap2zoo.moments.sigmoid import sigmoid_moments
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.publishing import publish
from ap2zoo.tasks.classification import CLASSIFICATION
from ap2zoo.tasks.multilabel import Sigmoids
from tests.zoo.models import SHAPE, export, images, runtime_of, sampled
from tests.zoo.shapes import CLASSES, class_folders
from tests.zoo.tags import label_file, tagged


def tagger(*ending, classes=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(100, classes), *ending)
    model[2].weight.data *= 3
    return model


@pytest.fixture(scope="module")
def tags(ap2, tmp_path_factory):
    """A model that `ap2 train` made, and other labelled images."""
    folder = tmp_path_factory.mktemp("tags")
    options = ["--task", "multilabel", "--size", 10, "--width", 0.5, "--epochs", 5, "--batch-size", 32]
    options += [
        "--arch",
        "convnet",
        "--validation-share",
        0.2,
        "--effort",
        0.03,
        "--samples",
        2,
        "--no-input-noise",
    ]
    result = ap2("train", "--data", label_file(folder / "train", 700), "--out", folder / "tags", *options)
    assert result.exit_code == 0, result.output
    return folder / "tags", label_file(folder / "test", 120, seed=2)


def test_independent_probabilities_are_served_as_they_are(tmp_path):
    model, said = tagger(nn.Sigmoid()), torch.tensor([0.997, 0.994, 0.002])
    model[2].weight.data *= 0.01
    model[2].bias.data = said.logit()
    (found,) = (
        Predictor.load(export(model, tmp_path)).predict(tagged(1, 0)[0][0], compare="ap1,mc-50").predictions
    )
    for estimate in (found, *found.comparisons.values()):
        assert estimate.probabilities == pytest.approx(said.tolist(), abs=3e-4)
        assert estimate.labels == CLASSES[:2]


@pytest.mark.parametrize(("ending", "task"), [([nn.Sigmoid()], None), ([], "multilabel")])
def test_each_method_follows_the_model(ending, task, tmp_path):
    runtime, x = runtime_of(export(tagger(*ending), tmp_path, task=task)), images(3)
    truth = tagger(nn.Sigmoid())
    samples = sampled(truth, x, 20_000)
    entropy = F.binary_cross_entropy(*[samples.mean(0)] * 2, reduction="none").sum(1)
    information = entropy - F.binary_cross_entropy(samples, samples, reduction="none").sum(2).mean(0)
    np.testing.assert_allclose(runtime.run(x.numpy(), "ap1").probabilities, truth.eval()(x).detach(), 1e-4)
    for method in ("ap2", "mc-20000"):
        scores = runtime.run(x.numpy(), method)
        np.testing.assert_allclose(scores.probabilities, samples.mean(0), atol=0.01)
        # A nearly certain class has a heavy tail, whose spread these samples give only roughly.
        np.testing.assert_allclose(scores.variances**0.5, samples.std(0), rtol=0.04, atol=1e-3)
        np.testing.assert_allclose(scores.entropy, entropy, atol=0.02)
        np.testing.assert_allclose(scores.mutual_information, information, atol=0.015)


def test_the_quadrature_holds_from_narrow_to_wide_logits():
    mean, std = torch.cartesian_prod(torch.tensor([-25.0, -4, 0, 1.3, 9]), torch.tensor([0, 0.1, 1, 3, 10])).T
    found = sigmoid_moments(mean[None], std[None] ** 2)
    quantiles = torch.special.ndtri((torch.arange(200_000, dtype=torch.float64) + 0.5) / 200_000)
    samples = (mean[:, None] + std[:, None] * quantiles).sigmoid()
    np.testing.assert_allclose(found.probabilities[0], samples.mean(1), rtol=2e-3, atol=1e-10)
    np.testing.assert_allclose(found.variances[0], samples.var(1), rtol=5e-3, atol=1e-9)


def test_the_likelihood_is_torch_s_binary_cross_entropy():
    likelihood, labels = Sigmoids(), tagged(40, 0)[1]
    logits, truth = 3 * images(1).reshape(-1)[:3] * images(40)[:, 0, 0, :3], torch.from_numpy(labels)

    def each(logits):
        return F.binary_cross_entropy_with_logits(logits, truth.float(), reduction="none")

    assert likelihood.loss(Moments(logits), truth, None) == pytest.approx(each(logits).sum(1).mean())
    np.testing.assert_allclose(
        likelihood.sampled_nll(logits[..., None], truth), each(logits).sum(1), 1e-4, 1e-6
    )
    hessian = torch.autograd.functional.hessian(lambda shift: each(logits + shift).sum(), torch.zeros(3))
    np.testing.assert_allclose(likelihood.curvature(logits), hessian, rtol=1e-4)
    # Balanced, a class that is ignored is best given even odds, however rare it is.
    level, weights = torch.zeros(3, requires_grad=True), torch.from_numpy(likelihood.balancing(labels, 3))
    likelihood.loss(Moments(level.expand(40, 3)), truth, weights).backward()
    assert level.grad.abs().max() < 1e-6


def test_the_divergence_counts_absence_too(tmp_path):
    runtime = runtime_of(export(tagger(nn.Sigmoid()), tmp_path))
    ap1, ap2 = (runtime.run(images(4).numpy(), method) for method in ("ap1", "ap2"))
    truth, found = (torch.from_numpy(scores.probabilities) for scores in (ap2, ap1))
    expected = torch.distributions.kl_divergence(*map(torch.distributions.Bernoulli, (truth, found))).sum(1)
    assert errors(ap1, ap2, runtime.task.outcomes)["kl"] == pytest.approx(float(expected.mean()), rel=1e-3)
    np.testing.assert_allclose(Sigmoids().divergence(truth, found), expected, rtol=1e-3, atol=1e-6)


def test_metrics_of_a_small_case():
    """The first class is scikit-learn's example for `average_precision_score`. The second has a tie."""
    probabilities = np.array([[0.1, 0.9], [0.4, 0.9], [0.35, 0.2], [0.8, 0.05]], np.float32)
    labels = np.array([[0, 1], [0, 0], [1, 0], [1, 0]], bool)
    found = metrics.Judged(probabilities, labels).quality()
    assert found["mean_average_precision"] == pytest.approx((5 / 6 + 1 / 2) / 2)
    assert (found["accuracy"], found["f1"]) == pytest.approx((1 / 2, 2 / 3))
    assert found["nll"] == pytest.approx(-np.log(0.81 * 0.06 * 0.28 * 0.76) / 4)
    assert metrics.Judged(probabilities, labels).risks() == pytest.approx([0, 0, 1 / 3, 1 / 2])


def test_a_trained_model_is_evaluated(ap2, tags):
    model, data = tags
    sizes = ["--reference-images", 30, "--reference-samples", 300, "--corrupted-images", 10]
    given = ["evaluate", "--model", model, "--data", data, "--methods", "ap1,ap2", *sizes]
    report = json.loads(ap2(*given, "--format", "json").stdout)
    assert report["methods"]["ap2"]["mean_average_precision"] > 0.9
    assert report["methods"]["ap2"]["accuracy"] > 0.6
    assert [c["images"] for c in report["advice"]["classes"]] == tagged(120, 2)[1].sum(0).tolist()
    distances = report["distance_from_sampling"]
    assert distances["ap2:variance"]["kl"]["error"] < distances["ap1:none"]["kl"]["error"]
    page = ap2(*given, "--format", "html").stdout
    assert "all labels right" in page
    assert "with sets" not in page
    assert "multi-label" in ap2(*given, "--coverage", 0.9).stderr


def test_a_trained_model_is_diagnosed_and_recalibrated(ap2, tags, tmp_path):
    model, data = tags
    diagnosis = ap2("diagnose", "--model", model, "--data", data, "--images", 3, "--samples", 300).stdout
    ending, _, ap1_kl, ap2_kl = diagnosis.splitlines()[-1].split()
    assert (ending, 0 < float(ap2_kl) < float(ap1_kl)) == ("sigmoid", True)
    result = ap2(
        "calibrate", "--model", model, "--data", data, "--out", tmp_path, "--keep-match", "--effort", 0.03
    )
    assert result.exit_code == 0, result.output
    manifest = runtime_of(tmp_path / "1").manifest
    assert (manifest.task, manifest.calibration.images["held_out"]) == ("multilabel", 120)


def test_a_classification_that_took_sigmoids_for_logits_is_pointed_out(ap2, tmp_path):
    model = tagger(nn.Sigmoid())
    preprocessing = preprocessing_for(Source("old", model), {"input_shape": SHAPE, "mean": 0.3, "std": 0.2})
    old = Classifier(trace(model, SHAPE), CLASSIFICATION, preprocessing, CLASSES, False)
    publish(old, tmp_path / "old", None, CalibrationOptions())
    data = class_folders(tmp_path / "data", 60)
    result = ap2("calibrate", "--model", tmp_path / "old", "--data", data, "--effort", 0.01)
    assert "ends in a sigmoid" in result.stderr
    assert "--task multilabel" in result.stderr
    assert result.exit_code == 1 and not (tmp_path / "old/2").exists()


def test_classification_puts_a_softmax_in_the_sigmoid_s_place(tmp_path):
    runtime, x = runtime_of(export(tagger(nn.Sigmoid()), tmp_path, task="classification")), images(2)
    expected = tagger(nn.Softmax(1)).eval()(x).detach()
    np.testing.assert_allclose(runtime.run(x.numpy(), "ap1").probabilities, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "task", "words"),
    [
        (tagger(nn.Softmax(1)), "multilabel", "ends in a softmax"),
        (tagger(classes=1), "multilabel", "has one logit"),
        (tagger(nn.Softmax(1), classes=1), None, "always 1"),
        (tagger(classes=1), None, "3 classes are named"),
        (tagger(), "tags", "classification or multilabel"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(model, task, words, tmp_path):
    with pytest.raises(Ap2Error, match=words):
        export(model, tmp_path, task=task)
