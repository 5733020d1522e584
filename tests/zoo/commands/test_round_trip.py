"""Train, export, serve, recalibrate and evaluate a tiny model."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ap2serve import Predictor
from ap2serve.backend.devices import choose_device
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.data.images import Pixels
from ap2zoo.evaluation.fidelity import Yardstick
from ap2zoo.evaluation.scoring import score
from ap2zoo.ir.storage import read_network
from tests.serve.decisive import copy_without_decisions
from tests.serve.helpers import serving
from tests.zoo.shapes import bars, class_folders

NUMBERS = ["0", "1", "2"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_trained_model_classifies_new_images(trained):
    pixels, labels = bars(90, seed=7)
    predictions = Predictor.load(trained).predict(list(pixels)).predictions
    assert np.mean([p.class_index for p in predictions] == labels) > 0.75
    assert all(min(p.variances) > 0 and p.label in p.prediction_set for p in predictions)
    assert np.mean([p.unfamiliar for p in predictions]) < 0.1
    assert Predictor.load(trained).predict([255 - pixels[0]]).predictions[0].unfamiliar


def test_the_server_gives_the_trained_models_answer(trained):
    picture = (trained / "1" / "sample-0.png").read_bytes()
    with serving("--models", str(trained)) as server:
        served = server.predict(picture)
    expected = Predictor.load(trained).predict([picture]).predictions[0]
    assert served["label"] == expected.label
    assert served["variances"] == pytest.approx(expected.variances, abs=1e-5)


def test_calibration_brings_ap2_closer_to_sampling(trained):
    runtime = Runtime(open_bundle(trained / "1"), choose_device("cpu", 1))
    data = Pixels(bars(40, seed=8)[0][:, None], None)
    yardstick = Yardstick(runtime, data, 300)
    raw, fitted = (
        yardstick.measure(score(runtime, data, "ap2", calibration=c)) for c in ("none", "variance")
    )
    assert fitted["kl"].error < raw["kl"].error
    assert fitted["std"].error < raw["std"].error


def test_every_graph_is_valid_and_runs_on_stock_onnxruntime(trained):
    paths = sorted((trained / "1").glob("*.onnx"))
    assert len(paths) == 8
    for path in paths:
        onnx.checker.check_model(path, full_check=True)
    ops = {node.op_type for node in onnx.load(trained / "1/ap2.onnx").graph.node if node.domain == "ai.ap2"}
    assert ops == {"FirstDropout", "Relu", "MaxPool2x2", "GaussianSoftmax", "NearestClass"}
    runtime = Runtime(open_bundle(trained / "1"), choose_device("cpu", 1))
    stock = onnxruntime.InferenceSession(trained / "1/ap2.onnx")
    for batch in (1, 5):
        inputs = runtime.manifest.preprocessing.normalise(bars(batch, seed=9)[0][:, None])
        (variances,) = stock.run(["variances"], {"input": inputs, "temperature": np.ones(1, np.float32)})
        np.testing.assert_allclose(
            variances, runtime.run(inputs, "ap2", calibration="variance").variances, atol=1e-5
        )


def test_calibrate_adds_a_version_and_leaves_the_old_one(ap2, trained, tmp_path):
    model = copy_without_decisions(trained, tmp_path / "bars")
    before = contents(model / "1")
    photos = class_folders(tmp_path / "photos", 90, NUMBERS)
    (photos / "1" / "broken.png").write_bytes(b"not a picture")
    result = ap2("calibrate", "--model", model, "--data", photos, "--effort", 0.005, "--exact")
    assert result.exit_code == 0, result.output
    assert "broken.png" in result.stderr
    assert contents(model / "1") == before
    old, new = open_bundle(model / "1"), open_bundle(model / "2")
    assert len(new.manifest.calibration.conformal_scores["ap2"]) == 90
    assert new.samples() == old.samples() != {}
    torch.testing.assert_close(read_network(new).weights, read_network(old).weights, rtol=0, atol=0)
    assert Predictor.load(model).predict([bars(1, 0)[0][0]]).version == "2"


@pytest.mark.parametrize(
    ("count", "names", "message"),
    [
        (12, NUMBERS, "at least 40 items"),
        (60, ["0", "1", "1"], "no images of '2'"),
        (60, ["0", "1", "cat"], "does not know: 'cat'"),
    ],
)
def test_calibrate_explains_unfit_data(ap2, trained, tmp_path, count, names, message):
    result = ap2("calibrate", "--model", trained, "--data", class_folders(tmp_path, count, names))
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (trained / "2").exists()


SMALL = ["--limit", 30, "--reference-images", 4, "--reference-samples", 30, "--corrupted-images", 4]


def test_evaluate_agrees_with_the_predictor(ap2, trained, tmp_path):
    photos = class_folders(tmp_path, 30, NUMBERS, seed=3)
    result = ap2(
        "evaluate", "--model", trained, "--data", photos, "--format", "json", "--methods", "AP2, mc-5", *SMALL
    )
    report = json.loads(result.stdout)
    pixels, labels = bars(30, seed=3)
    predictions = Predictor.load(trained).predict(list(pixels)).predictions
    pairs = list(zip(predictions, labels, strict=True))
    found = report["methods"]["ap2"]
    assert found["nll"] == pytest.approx(np.mean([-np.log(p.probabilities[y]) for p, y in pairs]), abs=1e-4)
    assert found["set_coverage"] == pytest.approx(np.mean([str(y) in p.prediction_set for p, y in pairs]))
    assert report["methods"]["mc-5"]["set_coverage"] is None
    assert set(report["corruptions"]) == {"noise", "blur", "rotation"}


def test_the_report_is_self_contained_and_keeps_names_as_text(ap2, trained, tmp_path):
    photos = class_folders(tmp_path / "<script>", 30, NUMBERS)
    ap2(
        "evaluate",
        "--model",
        trained,
        "--data",
        photos,
        "--out",
        tmp_path / "r.html",
        "--methods",
        "ap1,ap2",
        *SMALL,
    )
    page = (tmp_path / "r.html").read_text()
    assert page.count("src=") == page.count('src="data:image/')
    assert page.count('src="data:image/svg+xml') == 4
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["evaluate", "--methods", "ap3"], "method must be"),
        (["evaluate", "--coverage", "0.9999", "--methods", "ap2"], "at most 0.99"),
        (["train", "--dropout", "1"], "--dropout"),
        (["train", "--arch", "vgg"], "no architecture 'vgg'"),
        (["train", "--arch", "lenet5"], "16 pixels"),
    ],
)
def test_bad_options_are_named(ap2, trained, bars_data, tmp_path, words, message):
    place = ["--model", trained] if words[0] == "evaluate" else ["--out", tmp_path / "model"]
    result = ap2(*words, "--data", bars_data, *place)
    assert result.exit_code == 1
    assert message in result.stderr
