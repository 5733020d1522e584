import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from click.testing import CliRunner
from safetensors.numpy import load_file

from ap2serve import Ap2Error, Predictor, Regressor
from ap2serve.cli import main
from tests.serve.helpers import (
    BUNDLE,
    SAMPLE_FILES,
    SAMPLES,
    assert_error,
    b64,
    copy_bundle,
    eventually,
    serving,
)
from tests.serve.houses import HOUSES, INPUTS, TARGETS, houses

INFER = "/v2/models/houses/infer"
ROWS = houses(5, seed=7)[0].astype(np.float32)
MANIFEST = json.loads((HOUSES / "manifest.json").read_text())


@pytest.fixture(scope="module")
def regressor():
    return Regressor.load(HOUSES, device="cpu", threads=1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(HOUSES, folder / "houses" / "1")
    copy_bundle(folder / "clothes" / "1")
    return folder


@pytest.fixture(scope="module")
def mixed(models):
    with serving("--models", models, "--reload-s", 0.1, "--max-batch", 4, "--max-images", 8) as running:
        yield running


def message(rows=ROWS, **parameters):
    tensor = {"name": "input", "datatype": "FP32", "shape": np.shape(rows), "data": np.ravel(rows).tolist()}
    return json.dumps({"inputs": [tensor], "parameters": parameters})


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {out["name"]: np.reshape(out["data"], out["shape"]) for out in response.json()["outputs"]}


def scales(role):
    return np.array([(column["mean"], column["std"]) for column in MANIFEST[role]]).T


def numpy_samples(count):
    """The stored network under dropout, as (samples, rows, targets), by none of the project's code."""
    weights, random = load_file(HOUSES / "weights.safetensors"), np.random.default_rng(0)
    rate, (mean, std) = MANIFEST["provenance"]["recipe"]["dropout"], scales("inputs")
    x = np.broadcast_to((ROWS - mean) / std, (count, *ROWS.shape))
    for layer in (0, 3, 6):
        if layer:
            x = np.maximum(x, 0) * (random.random(x.shape) >= rate) / (1 - rate)
        x = x @ weights[f"network/{layer}.weight"].T + weights[f"network/{layer}.bias"]
    return x * scales("targets")[1] + scales("targets")[0]


def test_sampling_and_ap2_give_the_moments_of_dropout_samples(regressor):
    samples = numpy_samples(20_000)
    sampled = regressor.predict(ROWS, method="mc-20000", calibration="none", seed=1)
    assert (np.abs(sampled.mean - samples.mean(0)) < 0.05 * samples.std(0)).all()
    np.testing.assert_allclose(sampled.variance, samples.var(0), rtol=0.1)
    one_pass = regressor.predict(ROWS, calibration="variance")
    assert (np.abs(one_pass.mean - samples.mean(0)) < 0.2 * samples.std(0)).all()
    np.testing.assert_allclose(np.sqrt(one_pass.variance), samples.std(0), rtol=0.3)


@pytest.mark.parametrize("method", ["ap2", "mc-7"])
def test_full_calibration_adds_the_tau_term(regressor, method):
    full, bare = (regressor.predict(ROWS, method=method, calibration=c, seed=3) for c in ("full", "variance"))
    noise = MANIFEST["calibration"]["noise"]
    tau_term = noise["inverse_tau"] * scales("targets")[1] ** 2
    np.testing.assert_allclose(full.variance, bare.variance * noise["dropout_scale"] + tau_term)
    assert bare.interval is None


def test_rows_may_come_by_name_or_alone(regressor):
    expected = regressor.predict(ROWS).mean
    by_name = dict(reversed(list(zip(INPUTS, ROWS.T, strict=True)))) | {"street": ["x"] * 5}
    np.testing.assert_array_equal(regressor.predict(by_name).mean, expected)
    np.testing.assert_allclose(regressor.predict(ROWS[1].tolist()).mean, expected[1:2], rtol=1e-5)
    for bad, words in [({"area": [1]}, "'rooms' is missing"), ([[1, 2]], "3 numbers"), ([1, None, 2], "NaN")]:
        with pytest.raises(Ap2Error, match=words):
            regressor.predict(bad)


def test_a_real_client_gets_what_the_metadata_promises(mixed, regressor):
    with triton.InferenceServerClient(f"127.0.0.1:{mixed.port}") as client:
        tensor = triton.InferInput("input", [5, 3], "FP32").set_data_from_numpy(ROWS)
        result = client.infer(
            "houses", [tensor], parameters={"compare": "ap1,mc-100", "seed": 4, "coverage": 0.8}
        )
        metadata = client.get_model_metadata("houses")
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}]
    shapes = {output["name"]: output["shape"] for output in metadata["outputs"]}
    assert shapes == {"mean": [-1, 2], "variance": [-1, 2], "interval": [-1, 2, 2]}
    assert result.as_numpy("comparisons.ap1.variance") is None
    for prefix, method in [("", "ap2"), ("comparisons.ap1.", "ap1"), ("comparisons.mc-100.", "mc-100")]:
        alone = regressor.predict(ROWS, method=method, seed=4, coverage=0.8)
        for field in shapes:
            if (expected := getattr(alone, field)) is not None:
                np.testing.assert_allclose(result.as_numpy(prefix + field), expected, rtol=1e-4)


def test_concurrent_requests_get_their_own_answers_and_are_counted(mixed, regressor):
    rows, before = houses(24, seed=8)[0], mixed.metric("ap2_images_total", model="houses")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda row: outputs_of(mixed.post(INFER, content=message([row]))), rows))
    found = np.concatenate([reply["interval"] for reply in replies])
    np.testing.assert_allclose(found, regressor.predict(rows).interval, rtol=1e-4)
    assert mixed.metric("ap2_images_total", model="houses") == before + 24


@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        (message(ROWS[:, :2]), 400, "invalid_request", "[N, 3]"),
        (message(ROWS[:0]), 400, "no_images", "no rows"),
        (message([[1, 2, 3]] * 9), 413, "too_many_images", "8 rows"),
        (message([[1, 2, 1e39]]), 400, "invalid_input", "Row 0"),
        (message([[3e38, 2, 3]]), 400, "invalid_input", "overflows"),
        (message(top_k=1), 400, "invalid_option", "no top_k"),
        (message(input_variance=0.1), 400, "invalid_option", "no input_variance"),
        (message(coverage=0.999), 400, "coverage_unavailable", "at most 0.98"),
        (message(coverage=0.9, method="mc-5"), 400, "coverage_unavailable", "not for mc-5"),
        (message(coverage=0.9, calibration="none"), 400, "coverage_unavailable", "calibration=full"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_requests_are_refused(mixed, body, status, code, words):
    assert_error(mixed.post(INFER, content=body), status, code, words)


def test_images_go_to_the_classifier_and_not_to_the_regression(mixed):
    assert mixed.predict(model="clothes")["label"]
    for path in ("/predict", "/page/view", "/page/predict"):
        assert_error(
            mixed.post(path, content=SAMPLES[0], params={"model": "houses"}), 400, "wrong_task", INFER
        )
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(SAMPLES[0])]}
    assert_error(mixed.post(INFER, json={"inputs": [image]}), 400, "wrong_task")
    clothes, listed = mixed.get("/models").json()["models"]
    assert len(clothes["classes"]) == 10
    assert (listed["task"], listed["inputs"], listed["targets"]) == ("regression", INPUTS, TARGETS)


def test_a_new_version_is_loaded_and_an_edited_one_refused(mixed, models, tmp_path):
    shifted = [{**column, "mean": column["mean"] + column["std"]} for column in MANIFEST["inputs"]]
    for version, changes in [
        ("2", {}),
        ("3", {"inputs": shifted}),
        ("4", {"targets": MANIFEST["targets"][:1]}),
    ]:
        copy = shutil.copytree(HOUSES, tmp_path / version)
        (copy / "manifest.json").write_text(json.dumps(MANIFEST | changes))
        copy.rename(models / "houses" / version)
    eventually(lambda: len(mixed.get("/models").json()["refused"]) == 2)
    edited, short = (refused["error"] for refused in mixed.get("/models").json()["refused"])
    assert "stored check" in edited
    assert "one entry for each target" in short
    assert mixed.post(INFER, content=message()).json()["model_version"] == "2"


def test_each_tool_takes_the_model_or_names_the_one_that_does():
    with pytest.raises(Ap2Error, match="Regressor"):
        Predictor.load(HOUSES)
    with pytest.raises(Ap2Error, match="Predictor"):
        Regressor.load(BUNDLE)
    refused = CliRunner().invoke(main, ["predict", str(SAMPLE_FILES[0]), "--model", str(HOUSES)])
    assert (refused.exit_code, "regression model" in refused.output) == (1, True)
    timed = CliRunner().invoke(main, ["bench", "--model", str(HOUSES), "--rounds", "1", "--format", "json"])
    assert {cost["method"] for cost in json.loads(timed.stdout)["results"]} == {"ap1", "ap2", "mc-100"}
