"""The default for photos: a head on a frozen backbone, whose labels all train and all certify."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

from ap2serve import Predictor
from ap2serve.backend.sessions import Session
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import class_scores
from ap2zoo.calibration.folds import FOLDS, unseen_logits, with_folds
from ap2zoo.commands import train
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.frontends.huggingface import DEFAULT_BACKBONE
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.publish.origins import read_out_of_fold
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.tasks.multilabel import Sigmoids
from ap2zoo.training.cross_fitting import divide_for_head, trained_heads
from tests.zoo.frontends.test_huggingface import TRANSFORMER, saved
from tests.zoo.shapes import class_folders


def head(features, classes, rate=0.2):
    return trace(nn.Sequential(nn.Dropout(rate), nn.Linear(features, classes)), (features,))


def items(labels, numbers=None):
    """Each with a picture of its own."""
    pictures = np.random.default_rng(0).integers(256, size=(len(labels), 1, 12, 12), dtype=np.uint8)
    return Pixels(pictures, labels, items=np.arange(len(labels)) if numbers is None else numbers)


def blobs(count, features=20):
    random = np.random.default_rng(0)
    labels = np.arange(count) % 3
    return torch.tensor(
        random.normal(size=(count, features)) + np.eye(3, features)[labels] + 50
    ).float(), labels


def test_with_little_dropout_the_head_is_a_logistic_regression_that_counts_each_item_once():
    features, labels = blobs(90)
    rows = np.r_[np.arange(90), [0] * 5]
    (network,) = trained_heads(head(20, 3, 1e-6), features[rows], items(labels[rows], rows), SOFTMAX)
    scaled = 10 * (features - features.mean(0)) / features[rows].var(0, correction=0).sum().sqrt()
    expected = LogisticRegression(C=1 / 3, tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    found = run_plain(network, {INPUT: features})[network.output.name].softmax(1)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_head_s_moments_are_those_of_its_samples():
    torch.manual_seed(0)
    features, labels = blobs(60)
    (network,) = trained_heads(head(20, 3), features, items(labels), SOFTMAX)
    logits = run_moments(network, {INPUT: Moments(features[:1])})[network.output.name]
    samples = run_plain(network, {INPUT: features[:1].expand(20_000, -1)}, TorchSampler())[
        network.output.name
    ]
    torch.testing.assert_close(logits.mean[0], samples.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(logits.variance[0], samples.var(0), atol=0, rtol=0.05)


@pytest.mark.parametrize("several", [False, True])
def test_balancing_lifts_a_rare_class(several):
    features, labels = blobs(150)[0], (np.arange(150) % 15 == 0).astype(int)
    likelihood, data = (Sigmoids(), np.eye(2, dtype=bool)[labels]) if several else (SOFTMAX, labels)
    shares = []
    for balance in (False, True):
        (network,) = trained_heads(head(20, 2), features, items(data), likelihood, balance)
        logits = run_moments(network, {INPUT: Moments(features)})[network.output.name]
        shares.append(likelihood.log_outcomes(logits, paper=True).exp()[:, 1].mean())
    assert shares[0] == pytest.approx(1 / 15, abs=0.01)
    assert shares[1] > 0.2


def test_an_item_s_answer_owes_nothing_to_its_fold():
    features, labels = blobs(90)
    declared = np.arange(90) % 45
    data = with_folds(replace(items(labels, declared), groups=declared.astype(str)), features, 0)
    assert (data.folds[:45] == data.folds[45:]).all()
    own, answers = data.folds == 0, []
    for given in (labels, np.where(own, (labels + 1) % 3, labels)):
        *heads, _ = trained_heads(head(20, 3), features, replace(data, labels=given), SOFTMAX)
        answers.append(unseen_logits(heads, features, torch.from_numpy(data.folds)).mean)
    assert torch.equal(answers[0][own], answers[1][own])
    assert not torch.allclose(answers[0][~own], answers[1][~own], atol=0.01)


def test_an_item_leaves_as_much_of_its_class_to_train_on_as_a_new_photo_finds():
    random, features = np.random.default_rng(0), torch.eye(100)
    shares = []
    for seed in range(100):
        labels = random.integers(10, size=100)
        folds = with_folds(items(labels), features, seed).folds
        shares.append((labels[:, None] == labels)[folds[:, None] != folds].mean())
    assert np.mean(shares) == pytest.approx(0.1, abs=0.002)  # dealt class by class, it is 0.108


def test_items_whose_features_are_nearly_alike_share_a_fold():
    features, labels = blobs(90, 64)
    features[30:] = features[:30].repeat(2, 1) + 0.1 * (features[30:] - 50)
    folds = with_folds(items(labels), features, 0).folds.reshape(3, 30)
    assert (folds == folds[0]).all()
    assert np.bincount(folds[0]).tolist() == [3] * FOLDS


def test_relatives_in_other_folds_and_picked_photos_train_but_never_certify():
    data = with_folds(items(np.arange(60) % 2), features := blobs(60)[0], 0)
    other = np.flatnonzero(data.folds != data.folds[0])[-1]
    data.values[other] = data.values[0]
    training, parts = divide_for_head(replace(data, picked=np.arange(60) == 1), features, 0)
    assert (len(training), parts.guarantee) == (60, "cross-fitted")
    assert set(range(60)) - set(parts.held_out.items) == {0, 1, other}


@pytest.mark.parametrize(("rare", "guarantee"), [(250, "held-out"), (249, "cross-fitted")])
def test_plenty_of_every_class_gets_the_exact_guarantee(monkeypatch, rare, guarantee):
    monkeypatch.setattr("ap2zoo.calibration.parts._PLENTY", 500)
    training, parts = divide_for_head(items((np.arange(500) < rare).astype(int)), blobs(500)[0], 0)
    assert parts.guarantee == guarantee
    assert len(set(training.items) & set(parts.held_out.items)) == (0 if guarantee == "held-out" else 500)


def test_dividing_many_photos_copies_none(monkeypatch):
    monkeypatch.setattr("ap2zoo.data.images._MOST_COPIED_BYTES", 1 << 20)
    pictures = np.random.default_rng(0).integers(256, size=(100, 3, 224, 224), dtype=np.uint8)
    data = Pixels(pictures, np.arange(100) % 2, items=np.arange(100))
    tracemalloc.start()
    training, parts = divide_for_head(data, blobs(100)[0], 0)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < pictures.nbytes / 4
    for part in (training, parts.fitting):
        np.testing.assert_array_equal(part.values[:], pictures[part.items])


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    """A small backbone stands in for the download. Its 256 features can learn a hundred labels by heart."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**TRANSFORMER | {"hidden_size": 128}, initializer_range=0.2)
    folder = saved(tmp_path_factory.mktemp("backbone"), transformers.Dinov2Model(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "DEFAULT_BACKBONE", f"hf/{folder}")
        yield


def test_labels_that_are_learned_by_heart_promise_nothing(ap2, default, tmp_path, monkeypatch):
    for index, picture in enumerate(
        np.random.default_rng(0).integers(256, size=(100, 16, 16, 3), dtype=np.uint8)
    ):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{index}.png")
    passes, run = Counter(), Session.run

    def counted(session, feeds):
        passes.update(image.tobytes() for image in feeds.get(INPUT, ()))
        return run(session, feeds)

    with monkeypatch.context() as patch:
        patch.setattr("ap2serve.bundle.stem.MIN_SHARED_WEIGHTS", 0)
        patch.setattr("ap2zoo.data.images._MOST_COPIED_BYTES", 0)  # as if the photos were many
        patch.setattr(Session, "run", counted)
        result = ap2("train", "--data", tmp_path / "photos", "--out", tmp_path / "model", "--effort", 0.01)
    assert result.exit_code == 0, result.output
    assert "The guarantee is cross-fitted" in result.stderr
    bundle, predictor = open_bundle(tmp_path / "model/1"), Predictor.load(tmp_path / "model")
    manifest, files = bundle.manifest, open_data(tmp_path / "photos").main
    photos = files.load(manifest.preprocessing, manifest.classes)
    counts = [passes[image.tobytes()] for image in manifest.preprocessing.normalise(photos.values)]
    assert sorted(counts)[:-3] == [1] * 97  # three also check the export
    served = [answer.class_index for answer in predictor.predict(files.sources).predictions]
    assert np.mean(served == photos.labels) > 0.9
    assert manifest.quality["ap2"]["accuracy"] < 0.65
    assert all(rule.lowest_max_error > 0.3 for rule in manifest.calibration.decisions.values())
    assert manifest.calibration.temperatures["ap2"] >= 1
    assert manifest.calibration.guarantee == "cross-fitted"
    # The record has the very answers that certified.
    known, probabilities = read_out_of_fold(bundle)
    rows = [(known == own).all(1).argmax() for own in fingerprints(photos.values)]
    scores = np.sort(class_scores(probabilities)[rows, photos.labels])
    np.testing.assert_allclose(scores, manifest.calibration.conformal_scores["ap2"], atol=1e-5)
    others = class_folders(tmp_path / "others", 60, names="aba")
    result = ap2(
        "calibrate",
        "--model",
        tmp_path / "model",
        "--data",
        others,
        "--out",
        tmp_path / "next",
        "--effort",
        0.001,
    )
    assert result.exit_code == 0, result.output
    np.testing.assert_array_equal(read_out_of_fold(open_bundle(tmp_path / "next/1"))[1], probabilities)


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ((20, 19), [], "at least 40 items, and has 39"),
        ((50, 0), [], "at least two classes"),
        ((50, 1), [], "only one item of 'b'"),
        ((2, 2), ["--epochs", 3], "takes no --epochs. Leave that out, or add --arch convnet"),
        ((2, 2), ["--unlabelled", "."], "teaches a small network"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(ap2, default, tmp_path, counts, options, message):
    for name, count in zip("ab", counts, strict=True):
        class_folders(tmp_path / "photos", count, names=name * 3, seed=count)
    result = ap2("train", "--data", tmp_path / "photos", "--out", tmp_path / "model", *options)
    assert (result.exit_code, message in result.stderr) == (1, True), result.output


def test_with_no_network_it_names_the_way_out(ap2, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "DEFAULT_BACKBONE", DEFAULT_BACKBONE)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    result = ap2("train", "--data", class_folders(tmp_path / "photos", 42), "--out", tmp_path / "model")
    assert (result.exit_code, "--arch convnet" in result.stderr) == (1, True), result.output
