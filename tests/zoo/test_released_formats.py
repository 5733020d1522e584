"""Files written by earlier releases still open. The fixtures are never regenerated: a new format adds one.

Bundle format 1 and checkpoint format 1 were released at eb588c6, and bundle format 2 at 44b868b.
`python -m tests.zoo.new_fixture` makes the bundle of the current format.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ap2serve import Predictor, Regressor
from tests.zoo.shapes import class_folders

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_includes(found, stored):
    """Later releases may add fields, but not change these."""
    for name, value in stored.items():
        if isinstance(value, dict):
            assert_includes(found[name], value)
        else:
            assert found[name] == pytest.approx(value, abs=2e-4), name


@pytest.mark.parametrize("name", ["bundle-v1", "bundle-v2", "bundle-v3"])
def test_a_bundle_gives_its_old_answers(name):
    folder = FIXTURES / name
    predictor = Predictor.load(folder)
    for case in json.loads((folder / "answers.json").read_text()):
        reply = predictor.predict([folder / "picture.png"], **case["options"])
        assert_includes(reply.predictions[0].model_dump(), case["prediction"])


def test_a_version_2_posterior_is_read_back(ap2, tmp_path):
    old, data = FIXTURES / "bundle-v2", class_folders(tmp_path / "data", 45)
    result = ap2("calibrate", "--model", old, "--data", data, "--out", tmp_path / "new", "--keep-match")
    assert result.exit_code == 0, result.output
    before, after = (
        Predictor.load(model).predict([old / "picture.png"], calibration="variance").predictions[0]
        for model in (old, tmp_path / "new")
    )
    assert after.variances == pytest.approx(before.variances, rel=1e-3)


def test_a_version_1_regression_bundle_gives_its_old_answers():
    folder = FIXTURES / "regression-v1"
    regressor = Regressor.load(folder)
    for case in json.loads((folder / "answers.json").read_text()):
        reply = regressor.predict(case["rows"], **case["options"])
        for name, stored in case["outputs"].items():
            np.testing.assert_allclose(getattr(reply, name), stored, rtol=2e-4, err_msg=name)


def test_a_version_1_bundle_can_be_recalibrated(ap2, tmp_path):
    old, data = FIXTURES / "bundle-v1", class_folders(tmp_path / "data", 45)
    result = ap2("calibrate", "--model", old, "--data", data, "--out", tmp_path / "new", "--effort", 0.001)
    assert result.exit_code == 0, result.output
    before, after = (
        Predictor.load(model).predict([old / "picture.png"], calibration="none").predictions[0]
        for model in (old, tmp_path / "new")
    )
    assert after.logit_variances == pytest.approx(before.logit_variances, rel=1e-4)


def test_a_version_1_checkpoint_resumes(ap2, tmp_path):
    folder = FIXTURES / "checkpoint-v1"
    shutil.copytree(folder / "checkpoints", tmp_path / ".checkpoints")
    recipe = ["--arch", "lenet5", "--size", 16, "--epochs", 2, "--batch-size", 16, "--validation-share", 0.5]
    result = ap2("train", "--data", folder / "data", "--out", tmp_path, "--effort", 0.001, *recipe)
    assert result.exit_code == 0, result.output
    assert "at step 2 of 4" in result.stderr
