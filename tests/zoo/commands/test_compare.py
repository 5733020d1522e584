import json
import shutil

import numpy as np
import pytest

from ap2serve.backend.ort import ONE_CORE
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.commands import compare
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Images
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.versions import Version, of_means, of_shares, paired, verdict
from tests.zoo.shapes import CLASSES, bars, class_folders

NUMBERS = ["0", "1", "2"]


def test_the_exit_status_says_whether_the_new_version_is_clearly_worse(ap2, trained, tmp_path):
    good, muddled = trained / "1", shutil.copytree(trained / "1", tmp_path / "2")
    manifest = json.loads((muddled / "manifest.json").read_text("utf-8"))
    (muddled / "manifest.json").write_text(json.dumps(manifest | {"classes": ["1", "2", "0"]}))
    data, few = class_folders(tmp_path / "data", 45, NUMBERS), class_folders(tmp_path / "few", 6, NUMBERS)
    worse = ap2("compare", good, muddled, "--data", data)
    assert worse.exit_code == 1 and "clearly worse" in worse.stdout
    better = ap2("compare", muddled, good, "--data", data, "--data", few, "--format", "json")
    found = json.loads(better.stdout)
    assert (better.exit_code, found["verdict"]) == (0, "better")
    assert found["accuracy"]["low"] > 0.3 and found["brier"]["high"] < 0
    unknown = ap2("compare", good, good, "--data", few)
    assert unknown.exit_code == 0 and "too few" in unknown.stdout


def test_a_trained_on_image_counts_only_by_its_recorded_answer_and_a_doubtful_one_never(trained):
    runtime, (pictures, labels) = Runtime(open_bundle(trained / "1"), ONE_CORE), bars(60, 3)
    images = Images(list(pictures), [NUMBERS[k] for k in labels], picked=[False] * 50 + [True] * 10)
    seen = fingerprints(pictures[:20, None])
    fresh, forgetful = Version(runtime, None, None), Version(runtime, seen, None)
    assert paired(fresh, fresh, images)[0] == 50
    items, found = paired(fresh, forgetful, images)
    assert (items, verdict(items, found)) == (30, "no clear difference")

    always_wrong = np.eye(len(CLASSES))[(labels[:20] + 1) % 3]
    items, recorded = paired(fresh, Version(runtime, seen, (seen, always_wrong)), images)
    assert (items, verdict(items, recorded)) == (50, "worse")
    assert 50 * recorded["accuracy"].new == pytest.approx(30 * found["accuracy"].new)
    assert paired(fresh, forgetful, images.take(np.arange(20))) == (0, {})


@pytest.mark.parametrize("items", [30, 300])
def test_the_intervals_hold_the_true_difference(items):
    random, held = np.random.default_rng(0), []
    for _ in range(400):
        draws = random.random(items)
        shares = of_shares(draws > 0.04, (draws < 0.04) | (draws > 0.05))
        means = of_means(draws, draws + random.normal(0.1, 0.2, items))
        held.append([shares.low <= 0.03 <= shares.high, means.low <= 0.1 <= means.high])
    assert (np.mean(held, 0) > 0.92).all() and np.mean(held, 0)[1] < 0.98


@pytest.mark.parametrize(("old_has_record", "expected"), [(True, "worse"), (False, "too few")])
def test_a_version_with_no_record_is_not_judged_on_the_others_training_photos(
    ap2, trained, tmp_path, monkeypatch, old_has_record, expected
):
    old, new = trained / "1", shutil.copytree(trained / "1", tmp_path / "2")
    data = class_folders(tmp_path / "data", 45, NUMBERS)
    pixels = open_data(data).main.load(open_bundle(old).manifest.preprocessing, NUMBERS)
    seen, others = fingerprints(pixels.values), fingerprints(np.zeros_like(pixels.values[:1]))
    records = {"1": others if old_has_record else None, "2": seen}
    answers = {"1": None, "2": (seen, np.eye(3)[(pixels.labels + 1) % 3])}
    monkeypatch.setattr(compare, "read_trained_on", lambda bundle: records[bundle.path.name])
    monkeypatch.setattr(compare, "read_out_of_fold", lambda bundle: answers[bundle.path.name])
    result = ap2("compare", old, new, "--data", data, "--format", "json")
    assert json.loads(result.stdout)["verdict"] == expected
