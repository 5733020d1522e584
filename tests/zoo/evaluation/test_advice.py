"""A model that errs, from calibration through the server's answers to `ap2 evaluate`."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, roc_auc_score

from ap2serve import Predictor
from ap2serve.errors import OptionError
from ap2serve.promises.doubts import all_doubts
from ap2serve.promises.misses import items_for
from ap2serve.promises.scores import Scores
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification
from ap2zoo.calibration import decisions
from ap2zoo.calibration.evidence import Scored
from ap2zoo.calibration.parts import divide
from ap2zoo.data.images import Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation import intervals
from ap2zoo.evaluation.advice import advice_tables, advise
from ap2zoo.evaluation.comparison import Variant
from tests.serve.decisive import RELEASED
from tests.zoo.shapes import bars, class_folders

BRIEF = ["--reference-images", 0, "--corrupted-images", 0]


def noisy_folder(folder, count, seed):
    """Every twelfth image is nothing but background, so the model cannot know it."""
    class_folders(folder, count, ["0", "1", "2"], seed)
    random = np.random.default_rng(seed)
    for path in sorted(folder.glob("*/*.png"))[::12]:
        Image.fromarray(random.normal(60, 25, (10, 10)).clip(0, 255).astype(np.uint8)).save(path)
    return folder


@pytest.fixture(scope="module")
def calibrated(ap2, trained, tmp_path_factory):
    """The bundle, its held-out images, and the scores that calibration certified on them."""
    folder, seen = tmp_path_factory.mktemp("advice"), []
    data, certify = noisy_folder(folder / "data", 900, seed=5), decisions.certify
    sorted(data.glob("0/*"))[1].rename(data / "1/misfiled.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ap2zoo.calibration.parts._PLENTY", 500)
        patch.setattr(decisions, "certify", lambda *parts: seen.append(parts[1]) or certify(*parts))
        result = ap2("calibrate", "--model", trained, "--data", data, "--out", folder / "m", "--effort", 0.02)
    assert result.exit_code == 0, result.output
    (folder / "printed").write_text(result.stderr, "utf-8")
    manifest = open_bundle(folder / "m/1").manifest
    held_out = divide(open_data(data).main.load(manifest.preprocessing, manifest.classes)).held_out
    return folder / "m/1", held_out, dict(zip(("ap1", "ap2"), seen, strict=True))


@pytest.mark.parametrize("method", ["ap1", "ap2"])
def test_the_server_applies_the_very_rule_that_was_certified(calibrated, method):
    path, held_out, seen = calibrated
    predictor, fitted = Predictor.load(path, threads=1), open_bundle(path).manifest.calibration
    rule, images = fitted.decisions[method], list(held_out.values[:, 0])
    for max_error in (rule.lowest_max_error, 0.05, 0.5):
        found = predictor.predict(
            images, method=method, max_error=max_error, coverage_per_class=True
        ).predictions
        wrong = [
            p.class_index != y for p, y in zip(found, held_out.labels, strict=True) if p.decision == "accept"
        ]
        step = rule.thresholds.index(rule.threshold(max_error))
        assert (len(wrong), sum(wrong)) == (rule.accepted[step], rule.errors[step])
    assert sum(wrong) > 0
    assert [not p.unfamiliar for p in found] == seen[method].familiar.tolist()
    fields = Scores.__annotations__.keys() - {"embedding"}
    columns = {field: [getattr(p, field) for p in found] for field in fields}
    served = all_doubts(Scores(**{f: np.array(v) for f, v in columns.items() if v[0] is not None}))
    assert served.keys() == seen[method].doubts.keys()
    for name, doubts in served.items():
        np.testing.assert_allclose(doubts, seen[method].doubts[name], atol=5e-3, err_msg=name)
    for k in range(3):
        covered = [str(k) in p.prediction_set for p, y in zip(found, held_out.labels, strict=True) if y == k]
        assert np.mean(covered) >= 0.95


def test_the_summary_is_a_plan(calibrated):
    path, held_out, _ = calibrated
    printed, predictor = (path.parents[1] / "printed").read_text("utf-8"), Predictor.load(path, threads=1)
    parts = [
        "can accept without review",
        "a missed image",
        "for the next rate",
        "look wrong",
        "answers are right",
    ]
    assert sorted(parts, key=printed.index) == parts
    assert re.search(r"file\n1 +0 .*misfiled\.png", printed)
    assert not any(b"misfiled" in file.read_bytes() for file in path.iterdir())
    rate, shown = re.search(r"\n1:([\d.]+) .*?\) +([\d.]+)%", printed).groups()
    found = predictor.predict(list(held_out.values[:, 0]), max_miss={"1": rate}).predictions
    assert f"{100 * np.mean([p.decision == 'accept' and p.label != '1' for p in found]):.1f}" == shown
    rate, more = re.search(r"max_miss=1:([\d.]+) +about (\d+)", printed).groups()
    with pytest.raises(OptionError, match=f"It would take {items_for(float(rate))},"):
        predictor.predict(held_out.values[0, 0], max_miss={"1": rate})
    assert int(more) == pytest.approx((items_for(float(rate)) - sum(held_out.labels == 1)) / 0.4, abs=2)


def test_the_server_applies_the_combined_rule_that_was_certified(calibrated):
    path, held_out, _ = calibrated
    predictor, images = Predictor.load(path, threads=1), list(held_out.values[:, 0])
    found = predictor.predict(images, max_error=0.1, max_miss={"0": 0.06, "1": 0.1}).predictions
    predicted, accepted = np.array([[p.class_index, p.decision == "accept"] for p in found]).T
    wrong = (predicted != held_out.labels) & (accepted == 1)
    counts = [
        (wrong, accepted == 1, 0.1),
        (wrong, held_out.labels == 0, 0.06),
        (wrong, held_out.labels == 1, 0.1),
    ]
    for events, among, rate in counts:
        assert binomtest(int(events[among].sum()), int(among.sum()), rate, "less").pvalue <= 0.05 / 3


def test_calibration_names_a_class_with_too_few_images(ap2, trained, tmp_path):
    data = class_folders(tmp_path / "data", 150, ["0", "1", "2"])
    for path in sorted(data.glob("1/*"))[10:]:
        path.unlink()
    result = ap2("calibrate", "--model", trained, "--data", data, "--out", tmp_path / "m", "--effort", 0.02)
    assert "every prediction set will hold '1':" in result.stderr
    found = Predictor.load(tmp_path / "m").predict(list(bars(9, 0)[0]), coverage_per_class=True).predictions
    assert all("1" in prediction.prediction_set for prediction in found)


def test_the_advice_agrees_with_predictions_and_sklearn(ap2, calibrated, tmp_path):
    data = noisy_folder(tmp_path / "<b>", 240, seed=6)
    (data / "0/0.png").write_text("unreadable")
    words = ["evaluate", "--model", calibrated[0], "--data", data, "--methods", "ap2", *BRIEF]
    report = json.loads(ap2(*words, "--format", "json").stdout)
    advice, files = report["advice"], sorted(set(data.glob("*/*.png")) - {data / "0/0.png"})
    predictor, labels = Predictor.load(calibrated[0]), np.array([int(path.parent.name) for path in files])
    found = predictor.predict(files, max_error=0.05, coverage_per_class=True).predictions
    predicted, accepted = np.array([[p.class_index, p.decision == "accept"] for p in found]).T
    wrong = predicted != labels

    lowest, _, highest = advice["acceptance"]
    assert lowest["accepted"] is None and "at the lowest" in lowest["refusal"]
    exact = binomtest(int(accepted.sum()), len(files)).proportion_ci(method="wilson")
    assert list(highest["accepted"].values()) == pytest.approx([accepted.mean(), *exact], abs=1e-4)
    assert highest["errors"]["value"] == pytest.approx(wrong[accepted == 1].mean())
    assert advice["accuracy"]["value"] == pytest.approx(1 - wrong.mean())
    matrix = confusion_matrix(labels, predicted)
    pairs = {(int(pair["true"]), int(pair["predicted"])): pair["images"] for pair in advice["confusion"]}
    assert pairs == {place: count for place, count in np.ndenumerate(matrix) if count}
    assert [c["recall"]["value"] for c in advice["classes"]] == pytest.approx(
        matrix.diagonal() / matrix.sum(1)
    )
    covered = np.array([str(y) in p.prediction_set for p, y in zip(found, labels, strict=True)])
    assert [c["coverage_per_class"]["value"] for c in advice["classes"]] == [
        covered[labels == k].mean() for k in range(3)
    ]
    for method in ("ap1", "ap2"):
        own = predictor.predict(files, method=method).predictions
        expected = roc_auc_score([p.class_index for p in own] != labels, [-p.confidence for p in own])
        assert advice["error_auroc"][method]["confidence"]["value"] == pytest.approx(expected, abs=1e-3)
    surest, mistake = max(np.array(found)[wrong], key=lambda p: p.confidence), advice["mistakes"][0]
    assert (mistake["file"], mistake["predicted"]) == (surest.name, surest.label)
    with (
        Image.open(io.BytesIO(base64.b64decode(mistake["picture"].split(",")[1]))) as picture,
        Image.open(surest.name) as file,
    ):
        assert picture.tobytes() == file.tobytes()

    page, table = (ap2(*words, "--format", form).stdout for form in ("html", "table"))
    assert table.startswith("What ap2 can accept") and re.search("<h2>(.*?)</h2>", page)[1] in table
    assert re.findall('src="(data:image/png[^"]+)', page) == [m["picture"] for m in advice["mistakes"]]
    assert "<b>" not in page and "(95%)" in table
    for words in (f"With every image accepted, {1 - wrong.mean():.1%}", "Risk at 90% is the error rate"):
        assert words in table and words in page
    assert report["risk"]["ap2"]["errors"][-1] == pytest.approx(wrong.mean())


def test_sets_that_fall_short_of_their_coverage_are_pointed_out(ap2, calibrated, tmp_path):
    data = noisy_folder(tmp_path / "data", 120, seed=7)
    words = ["evaluate", "--model", calibrated[0], "--data", data, "--methods", "ap2", *BRIEF]
    assert "fall short" not in ap2(*words).stdout
    for file in sorted(data.glob("0/*"))[::2]:
        file.rename(data / "1" / f"misfiled-{file.name}")
    assert "The sets of ap2 fall short of a coverage of 0.95." in ap2(*words).stdout


def test_a_thousand_classes_of_an_older_bundle_make_short_tables():
    manifest = open_bundle(RELEASED).manifest.model_copy(
        update={"classes": [f"\x1b{k}" for k in range(1000)]}
    )
    probabilities = np.random.default_rng(0).dirichlet(np.ones(1000), 900)
    scores = {"ap2": Scores(probabilities, np.log(probabilities), np.ones(900))}
    data = Pixels(np.zeros((900, 3, 2, 2), np.uint8), np.arange(900))
    advice = advise(Classification(manifest), Scored(data, scores), Variant("ap2"), None)
    text = "\n".join(map(str, advice_tables(advice)))
    assert len(advice["classes"]) == 1000 and len(text.splitlines()) < 90
    assert "Run `ap2 calibrate`" in text and "\x1b" not in text


@pytest.mark.parametrize("errors", [3, 40])
def test_the_interval_of_an_auroc_holds_the_truth(errors):
    random, wrong = np.random.default_rng(0), np.arange(300) < errors
    found = [intervals.auroc(random.normal(2 * wrong), wrong) for _ in range(300)]
    assert np.mean([one["low"] <= 0.92135 <= one["high"] for one in found]) >= 0.92  # Φ(2/√2)
