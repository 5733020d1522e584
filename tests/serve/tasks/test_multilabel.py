"""A multi-label bundle through each way of asking. Its stored answers come from the release that wrote it."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from ap2serve import Predictor
from ap2serve.cli import main
from tests.serve.helpers import assert_error, b64, serving

TAGS = Path(__file__).parents[2] / "fixtures" / "multilabel-v2"
CASES = json.loads((TAGS / "answers.json").read_text())
CLASSES = ["across", "diagonal", "upright"]
TWO, NONE = TAGS / "two.png", TAGS / "none.png"  # an upright and a level bar; no bar


@pytest.fixture(scope="module")
def server():
    with serving("--models", TAGS, "--max-error", 0.05) as running:
        yield running


def test_the_bundle_gives_its_stored_answers(server):
    predictor = Predictor.load(TAGS)
    for case in CASES:
        picture, options = TAGS / case["picture"], case["options"]
        direct = predictor.predict(picture, **options).predictions[0].model_dump()
        for found in (direct, server.predict(picture.read_bytes(), **options)):
            for field, stored in case["prediction"].items():
                assert found[field] == pytest.approx(stored, abs=5e-4), field


def test_labels_are_the_likely_classes_in_order(server):
    found = server.predict(TWO.read_bytes())
    assert found["labels"] == sorted(
        ["across", "upright"], key=lambda c: -found["probabilities"][CLASSES.index(c)]
    )
    assert server.predict(NONE.read_bytes())["labels"] == []
    assert {
        found[field] for field in ("label", "class_index", "confidence", "prediction_set", "decision")
    } == {None}
    shortened = server.predict(TWO.read_bytes(), top_k=1)
    assert shortened["labels"] == found["labels"]
    assert shortened["class_indices"] == [CLASSES.index(found["labels"][0])]
    assert server.get("/models").json()["models"][0]["task"] == "multilabel"
    assert server.metric("ap2_entropy_nats_count") == server.metric("ap2_images_total") >= 3


def test_v2_gives_the_tensors_that_it_announces(server):
    route = f"/v2/models/{server.get('/models').json()['default']}"
    given = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [2],
        "data": [b64(p.read_bytes()) for p in (TWO, NONE)],
    }
    outputs = {
        o["name"]: o for o in server.post(f"{route}/infer", json={"inputs": [given]}).json()["outputs"]
    }
    announced = {
        o["name"]: (o["datatype"], [2, *o["shape"][1:]]) for o in server.get(route).json()["outputs"]
    }
    assert {name: (o["datatype"], o["shape"]) for name, o in outputs.items()} == announced
    assert outputs["labels"]["data"] == [True, False, True, False, False, False]


@pytest.mark.parametrize(
    ("option", "value", "code"),
    [
        ("coverage", 0.9, "coverage_unavailable"),
        ("coverage_per_class", "true", "coverage_unavailable"),
        ("max_error", 0.05, "max_error_unavailable"),
    ],
)
def test_promises_about_one_true_class_are_refused(server, option, value, code):
    response = server.post("/predict", content=TWO.read_bytes(), params={option: value})
    assert_error(response, 400, code, "multi-label", option)


def test_feedback_is_refused(server):
    reply = server.post("/predict", content=TWO.read_bytes()).json()
    response = server.post("/feedback", json=reply | {"labels": [["across", "upright"]]})
    assert_error(response, 400, "invalid_feedback", "Feedback is for classification")


def test_the_command_s_table_and_csv(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the command sets it
    monkeypatch.chdir(TAGS)

    def printed(*options):
        words = ["predict", TWO.name, NONE.name, "--model", str(TAGS), *options]
        return CliRunner().invoke(main, words, catch_exceptions=False).stdout

    two = Predictor.load(TAGS).predict(TWO).predictions[0]
    _, *rows, empty = (line.split() for line in printed().splitlines())
    for row, label in zip(rows, two.labels, strict=True):
        k = CLASSES.index(label)
        assert row[2:6] == [label, f"{two.probabilities[k]:.3f}", "±", f"{two.variances[k] ** 0.5:.3f}"]
    assert empty[:3] == ["none.png", "ap2", "(none)"]
    assert [line.count("±") for line in printed("--top-k", "1").splitlines()] == [0, 1, 0, 0]
    first, second = csv.DictReader(io.StringIO(printed("--format", "csv")))
    assert (first["labels"], second["labels"], "label" in first) == ("|".join(two.labels), "", False)
    np.testing.assert_allclose([float(first[f"variance:{c}"]) for c in CLASSES], two.variances, rtol=1e-3)
