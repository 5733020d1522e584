"""The accuracy estimate's fit, and the commands that make and use it."""

import json

import numpy as np
import pytest
from PIL import Image

from ap2serve import Predictor
from ap2serve.inference.runtime import Runtime
from ap2serve.promises.accuracy import AccuracyFit
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.accuracy import (
    DamageTrial,
    by_predicted_class,
    damaged_copies,
    unnoticed_damage,
    with_slopes,
)
from ap2zoo.data import damage
from ap2zoo.ir.run import Tuning
from tests.serve.decisive import RELEASED, copy_without_decisions
from tests.zoo.shapes import bars, class_folders


def test_numbers_by_predicted_class_give_each_true_class_its_own_mean():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=30_000)
    right = random.random(len(labels)) < np.array([0.95, 0.9, 0.7])[labels]
    predicted = np.where(right, labels, (labels + 1) % 3)
    numbers = np.array(by_predicted_class(right, predicted, labels, 4))
    assert [numbers[predicted[labels == k]].mean() for k in range(3)] == pytest.approx(
        [0.95, 0.9, 0.7], abs=0.01
    )
    assert numbers[3] == pytest.approx(right.mean(), abs=1e-3)  # a class that was never seen


def test_the_slopes_follow_many_cases_and_keep_their_defaults_without_any():
    fit = AccuracyFit(confidences={}, accuracies=[], counts=[])
    signs = np.random.default_rng(0).random((400, 2)) / 4
    found = with_slopes(fit, np.c_[signs, signs @ [1.4, 0.3]])
    assert (found.shortfall_slope, found.collapse_slope) == pytest.approx((1.4, 0.3), abs=0.05)
    assert with_slopes(fit, np.empty((0, 3))) == fit


def test_a_large_or_opaque_network_runs_no_more_copies_than_it_has_images():
    resnet50 = 4_600_000_000
    assert damaged_copies(resnet50, 1000, 1) <= damaged_copies(None, 1000, 1) == 1000


def test_every_kind_of_damage_is_tried_however_dear_the_network():
    assert damaged_copies(10**11, 1000, 1) == 13 * 32


def test_damage_goes_unnoticed_only_if_its_drop_is_clear_and_no_fluke_among_many():
    def trial(kind, shortfall, lost, regained=0):
        return DamageTrial(
            kind, np.array([shortfall, 0, 0]), np.repeat([1, -1, 0], [lost, regained, 32 - lost - regained])
        )

    fit, seen = AccuracyFit(confidences={}, accuracies=[], counts=[]), trial("noise", 0.3, 12)
    assert unnoticed_damage(fit, [seen, trial("blur", -0.02, 12), trial("haze", 0.05, 9)]) == ["blur", "haze"]
    assert unnoticed_damage(fit, [seen, trial("blur", -0.02, 9, 5), trial("haze", 0, 2)]) == []
    assert unnoticed_damage(fit, [seen] * 12 + [trial("blur", -0.02, 8)]) == []


def test_a_model_that_errs_with_its_usual_confidence_gets_no_estimate_and_evaluate_says_why(
    ap2, trained, tmp_path, monkeypatch
):
    def swapping(pixels, level):
        return np.roll(pixels, 1, 0)

    monkeypatch.setattr("ap2zoo.calibration.accuracy._DAMAGE", {swapping: (1, 1, 1)})
    photos, out = class_folders(tmp_path / "photos", 90, ["0", "1", "2"]), tmp_path / "out"
    made = ap2(
        "calibrate", "--model", trained, "--data", photos, "--out", out, "--keep-match", "--effort", 0.15
    )
    assert open_bundle(out / "1").manifest.calibration.accuracy_estimate is None
    refused = ap2("evaluate", "--model", out, "--data", unlabelled(tmp_path / "a", bars(200, 5)[0]))
    assert refused.exit_code == 1 and "(swapping)" in refused.stderr and "(swapping)" in made.stderr


def unlabelled(folder, pixels):
    folder.mkdir()
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"{index}.png")
    return folder


def test_evaluate_estimates_the_accuracy_of_a_folder_without_labels(ap2, trained, tmp_path):
    pixels, labels = bars(400, seed=5)
    found = {}
    for name, images in (("clean", pixels), ("blurred", damage.blur(pixels[:, None], 20)[:, 0])):
        result = ap2(
            "evaluate", "--model", trained, "--data", unlabelled(tmp_path / name, images), "--format", "json"
        )
        predictions = Predictor.load(trained).predict(list(images)).predictions
        found[name] = np.mean([p.class_index for p in predictions] == labels)
        assert json.loads(result.stdout)["methods"]["ap2"]["estimated_accuracy"] == pytest.approx(
            found[name], abs=0.12
        )
    assert found["blurred"] < found["clean"] - 0.25
    for form in ("table", "html"):
        result = ap2(
            "evaluate", "--model", trained, "--data", tmp_path / "clean", "--format", form, "--methods", "ap1"
        )
        assert "estimated accuracy" in result.stdout


@pytest.mark.parametrize(
    ("count", "words", "message"),
    [
        (199, [], "199 are too few"),
        (200, ["--methods", "ap2,mc-10"], "mc-10 cannot be measured"),
        (200, ["--model", RELEASED], "Run `ap2 calibrate`"),
    ],
)
def test_evaluate_says_why_it_cannot_estimate(ap2, trained, tmp_path, count, words, message):
    result = ap2(
        "evaluate", "--model", trained, "--data", unlabelled(tmp_path / "a", bars(count, 5)[0]), *words
    )
    assert result.exit_code == 1
    assert message in result.stderr


def test_evaluate_counts_copies_once(ap2, trained, tmp_path):
    result = ap2("evaluate", "--model", trained, "--data", unlabelled(tmp_path / "a", [*bars(3, 5)[0]] * 70))
    assert "without copies 3 are too few" in result.stderr


def test_keep_match_changes_the_fits_to_labels_and_not_the_match(ap2, trained, tmp_path):
    model = copy_without_decisions(trained, tmp_path / "bars")
    photos = class_folders(tmp_path / "photos", 90, ["0", "1", "2"])
    result = ap2("calibrate", "--model", model, "--data", photos, "--effort", 0.005, "--keep-match")
    assert result.exit_code == 0, result.output
    assert sum(open_bundle(model / "2").manifest.calibration.accuracy_estimate.counts) == 90
    for noise in (0, 0.01):
        old, new = (
            Predictor.load(model / version)
            .predict([bars(1, 0)[0][0]], calibration="variance", input_variance=noise)
            .predictions[0]
            for version in "12"
        )
        assert new.logit_variances == pytest.approx(old.logit_variances, rel=1e-5)
        assert new.probabilities == pytest.approx(old.probabilities, abs=1e-6)


def test_a_match_that_is_read_back_wrongly_is_not_kept(ap2, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("ap2zoo.calibration.kept.Tuning", lambda corrections, factorised: Tuning())
    photos = class_folders(tmp_path / "photos", 90, ["0", "1", "2"])
    result = ap2("calibrate", "--model", trained, "--data", photos, "--out", tmp_path / "out", "--keep-match")
    assert "cannot be kept" in result.stderr
    assert not (tmp_path / "out").exists()


def test_each_method_has_the_novelty_of_one_pass_and_ap1_runs_no_other(trained, monkeypatch):
    predictor, pixels = Predictor.load(trained), list(bars(200, seed=6)[0])

    def novelty(**options):
        return np.array([p.novelty for p in predictor.predict(pixels, **options).predictions])

    by_ap1, by_ap2 = novelty(method="ap1"), novelty(compare="ap1")
    assert np.abs(by_ap1 - by_ap2).mean() < 0.1
    np.testing.assert_array_equal(novelty(calibration="variance"), by_ap2)
    for options in ({"method": "mc-3"}, {"calibration": "none"}, {"input_variance": 0.01}):
        np.testing.assert_array_equal(novelty(**options), by_ap1)
    methods, run = [], Runtime.run
    monkeypatch.setattr(
        Runtime, "run", lambda *args, **options: methods.append(args[2]) or run(*args, **options)
    )
    novelty(method="ap1")
    assert set(methods) == {"ap1"}
