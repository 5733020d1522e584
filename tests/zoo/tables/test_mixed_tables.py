"""A table with text, truths and gaps, from training to every way of asking."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton

from ap2serve import Ap2Error, Regressor
from tests.serve.helpers import assert_error, serving

PREMIUMS = {"North": 0, "Süd": 60, "None": 120}
INPUTS = ["area", "district", "garden", "age"]
ROWS = [[80, "Süd", True, 10], [50.5, "None", False, None], [120, "North", False, 30]]


def price(area, district, garden, age):
    """A missing age is worth far more than an average one, so filling alone would not find it."""
    return 2 * area + PREMIUMS[district] + 40 * garden + (90 if age is None else -age)


@pytest.fixture(scope="module")
def trained(ap2, tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("flats") / "flats.csv"
    rows = []
    for n in range(1500):
        row = [random.integers(30, 150), random.choice(list(PREMIUMS)), n % 2 == 0, n % 41 if n % 5 else None]
        rows.append([f"F{n}", *row, round(price(*row) + random.normal(0, 3), 1)])
    with path.open("w", encoding="utf-8", newline="") as file:
        total = ["Total", "", "", "", "", sum(row[-1] for row in rows)]
        csv.writer(file).writerows([["id", *INPUTS, "price"], *rows, total])
    options = ["--target", "price", "--ignore", "id", "--dropout", 0.005, "--effort", 0.2]
    result = ap2("train", "--data", path, *options, "--out", path.parent / "models" / "flats")
    assert result.exit_code == 0, result.output
    return path, path.parent / "models" / "flats", result.output


@pytest.fixture(scope="module")
def regressor(trained):
    return Regressor.load(trained[1])


def test_training_says_what_it_read_and_learns_each_effect(trained, regressor):
    for words in ("line 1502 is a total", "'district' has 3 categories", "'age' has 300 empty cells"):
        assert words in trained[2]
    np.testing.assert_allclose(regressor.predict(ROWS).mean[:, 0], [price(*row) for row in ROWS], atol=6)


def test_evaluate_and_calibrate_read_the_same_table(ap2, trained, tmp_path):
    path, model, _ = trained
    assert ap2("calibrate", "--model", model, "--data", path, "--out", tmp_path).exit_code == 0
    found = json.loads(ap2("evaluate", "--model", tmp_path, "--data", path, "--format", "json").stdout)
    assert found["rows"] == 1500
    assert found["methods"]["ap2"]["price"]["rmse"] == pytest.approx(3, rel=0.3)


def test_rows_come_in_any_form(regressor):
    frame = pd.DataFrame(ROWS, columns=INPUTS)
    forms = [
        frame,
        frame.convert_dtypes(),
        frame.astype({"district": "category"}).rename(columns=str.upper),
        pd.read_csv(io.StringIO(frame.to_csv())),  # which takes the district None for NaN
        frame.to_dict("records"),
        frame.to_dict("list"),
        frame.to_numpy(),
        [["80", " süd", "TRUE", "1e1"], ["50.5", "none", "0", ""], ["120", "NORTH", "false", "30"]],
    ]
    expected = regressor.predict(ROWS).mean
    for rows in forms:
        np.testing.assert_array_equal(regressor.predict(rows).mean, expected)
    for row in (ROWS[1], frame.iloc[1], dict(zip(INPUTS, ROWS[1], strict=True))):
        np.testing.assert_allclose(regressor.predict(row).mean, expected[1:2], rtol=1e-5)


def test_all_faults_of_a_request_are_named(regressor):
    with pytest.raises(Ap2Error) as refusal:
        regressor.predict([ROWS[0], [80, "West", "maybe", 1], [None, "Süd", True, "1,200"]])
    assert refusal.value.index == 1
    assert [line.split(":")[0] for line in str(refusal.value).splitlines()] == [
        f"Row {row}, column '{name}'" for row, name in zip([2, 1, 1, 2], INPUTS, strict=True)
    ]
    assert "'West' was not seen in training. The model knows 'None', 'North', 'Süd'" in str(refusal.value)


def test_v2_takes_rows_as_they_are(trained, regressor):
    def post(rows, datatype="BYTES"):
        tensor = {"name": "input", "datatype": datatype, "shape": [len(rows), 4], "data": rows}
        return server.post("/v2/models/flats/infer", json={"inputs": [tensor]})

    expected = regressor.predict(ROWS).mean
    with serving("--models", trained[1].parent) as server:
        np.testing.assert_allclose(post(ROWS).json()["outputs"][0]["data"], expected[:, 0], rtol=1e-5)
        with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            (wanted,) = client.get_model_metadata("flats")["inputs"]
            tensor = triton.InferInput("input", [3, 4], wanted["datatype"])
            result = client.infer("flats", [tensor.set_data_from_numpy(np.array(ROWS, object))])
        np.testing.assert_allclose(result.as_numpy("mean"), expected, rtol=1e-5)
        assert_error(post([[80, "West", True, 1]]), 400, "invalid_input", "'West' was not seen")
        assert_error(post([[80, 1, 1, None]], "FP32"), 400, "invalid_input", "'1.0' was not seen")
        assert_error(post(ROWS, "FP32"), 400, "invalid_request", "as BYTES")
        assert_error(post([[80, "Süd", True]]), 400, "invalid_request", "4 cells")
        (listed,) = server.get("/models").json()["models"]
    assert (listed["categories"], listed["may_be_empty"]) == ({"district": sorted(PREMIUMS)}, ["age"])


def test_predict_keeps_every_row_and_column(ap2, trained, regressor, tmp_path):
    (path := tmp_path / "offers.csv").write_text(
        "Note;Age;Area;District;Garden;error\n=1+1;10;80;Süd;TRUE;-2,5\n007;;50,5;None;FALSE;\nx\x1b;1;80;West;TRUE;\n",
        "utf-8",
    )
    result = ap2("predict", path, "--model", trained[1], "--out", tmp_path / "out.csv", "--coverage", 0.8)
    assert (result.exit_code, "line 4, column 'district'" in result.output) == (1, True), result.output
    found = pd.read_csv(tmp_path / "out.csv", sep=";", decimal=",", dtype={"Note": str})
    assert list(found["Note"]) == ["'=1+1", "007", "x\\x1b"]
    assert (found["error"][0], found["filled"][1], "'West'" in found["error_"][2]) == (-2.5, "age", True)
    expected = regressor.predict(ROWS[:2], coverage=0.8).interval[:, 0]
    np.testing.assert_allclose(found[["price:low", "price:high"]], [*expected, [np.nan] * 2], rtol=1e-5)
    as_json = json.loads(
        ap2("predict", path, "--model", trained[1], "--format", "json", "--compare", "ap1").stdout
    )
    assert (as_json["rows"][0]["Note"], as_json["rows"][2]["price:mean:ap1"]) == ("=1+1", None)
    assert "would replace" in ap2("predict", path, "--model", trained[1], "--out", path).output


def test_predict_needs_nothing_of_the_zoo(trained):
    script = "import sys; sys.modules.update(torch=None, ap2zoo=None); from ap2serve.cli import main; main()"
    command = [sys.executable, "-c", script, "predict", trained[0], "--model", trained[1]]
    done = subprocess.run(command, capture_output=True, check=True)
    found = pd.read_csv(io.BytesIO(done.stdout))
    assert (found["price"] - found["price:mean"]).abs().max() < 20
    assert (len(found), found["error"].count(), b"line 1502 is a total" in done.stderr) == (1501, 1, True)
