import csv
import io
import json
import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from PIL import Image

from ap2serve import Reply
from ap2serve.cli import main
from tests.serve.helpers import AP2, SAMPLES, assert_same_answer


@pytest.fixture
def ap2(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS
    )  # commands set it for their process
    files = {"=1+1.PNG": SAMPLES[0], "broken.jpg": b"?", "é\x1b[2J.png": SAMPLES[1], "Thumbs.db": b"\xd0\xcf"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_json_is_the_http_reply_and_survives_a_bad_file(ap2, expected):
    result = ap2("predict", ".", "--format", "JSON")
    reply = json.loads(result.stdout)
    assert len(Reply.model_validate(reply).predictions) == 2
    for found, wanted in zip(reply["predictions"], expected, strict=False):
        assert_same_answer(found, wanted)
    assert [error["name"] for error in reply["errors"]] == ["broken.jpg"]
    assert result.exit_code == 1
    assert "broken.jpg" in result.stderr
    assert "1 of 3 files" in result.stderr


def test_csv_keeps_names_as_text(ap2, expected):
    rows = list(csv.DictReader(io.StringIO(ap2("predict", ".", "--format", "csv", "--top-k", "2").stdout)))
    assert [row["name"] for row in rows] == ["'=1+1.PNG", "é\\x1b[2J.png", "broken.jpg"]
    label, k = expected[0]["label"], expected[0]["class_index"]
    assert float(rows[0][f"probability:{label}"]) == pytest.approx(expected[0]["confidence"], abs=1e-5)
    assert float(rows[0][f"variance:{label}"]) == pytest.approx(expected[0]["variances"][k], abs=1e-5)
    assert "supported format" in rows[2]["error"]


def test_a_table_for_a_classifier_is_told_to_name_a_regression(ap2, tmp_path):
    (tmp_path / "rows.csv").write_text("area\n85")
    assert "name a regression with --model" in ap2("predict", "rows.csv").stderr
    assert "regression" not in ap2("predict", "broken.jpg").stderr


def test_the_table_escapes_control_characters(ap2, expected, tmp_path):
    (tmp_path / os.fsdecode(b"\xff.png")).write_bytes(SAMPLES[1])
    result = ap2("predict", "é\x1b[2J.png", os.fsdecode(b"\xff.png"), "--compare", "ap1")
    assert result.exit_code == 0
    _, first, second, third, _ = result.stdout.splitlines()
    assert first.startswith("é\\x1b[2J.png")
    assert third.startswith("\\udcff.png")
    assert f"{expected[1]['confidence']:.3f} ±" in first
    assert "±" not in second


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["predict", ".", "--method", "ap3"], "method must be"),
        (["predict", ".", "--model", "nowhere"], "nowhere is neither"),
        (["serve", "--api-key", " , "], "holds no key"),
        (["serve", "--api-key-file", "nowhere"], "cannot be read"),
    ],
)
def test_an_error_is_one_line(ap2, arguments, cause):
    result = ap2(*arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("flags", "served"),
    [([], ["a:b c"]), (["--models", "x"], ["x"]), (["--models", "x", "--models", "y"], ["x", "y"])],
)
def test_every_models_flag_counts(ap2, monkeypatch, flags, served):
    started = []
    monkeypatch.setenv("AP2_MODELS", "a:b c")
    monkeypatch.setattr("ap2serve.http.server.run_server", started.append)
    ap2("serve", *flags)
    assert list(map(str, started[0].models)) == served


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*AP2, "serve", "--port", port], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot listen on 127.0.0.1 port {port}")


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_serving_imports_neither_torch_nor_the_zoo():
    result = run_python(
        "import sys, ap2serve.cli.serve, ap2serve.cli.predict, ap2serve.http.server;"
        "ap2serve.cli.main(['--help'], standalone_mode=False);"
        "print({'torch', 'ap2zoo'} & set(sys.modules))"
    )
    assert "train" in result.stdout
    assert result.stdout.endswith("set()\n")


def test_a_zoo_command_names_its_extra():
    result = run_python(
        "import sys; sys.modules['torch'] = None; from ap2serve.cli import main;"
        "main(['train', '--data', 'x', '--arch', 'lenet', '--out', 'x'])"
    )
    assert result.returncode == 1
    assert (
        result.stderr == "Error: This command needs torch, from the zoo extra. "
        "Run `pip install '.[zoo]'` in a clone of ap2serve's repository.\n"
    )
