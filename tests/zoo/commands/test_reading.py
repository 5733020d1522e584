"""The options for data and pixels, through the commands."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from ap2serve import Predictor
from tests.zoo.shapes import SIDE, bars

NAMES = ["вдоль", "косо", "стоя"]
READING = ["--label-column", "вид", "--encoding", "cp1251"]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """An imagefolder of 12-bit pictures, whose metadata is in Windows-1251 and has a column too many."""
    folder = tmp_path_factory.mktemp("scans")
    for split, count in (("train", 300), ("test", 60)):
        (folder / split).mkdir()
        rows = ["file_name,вид,смена"]
        for index, (pixels, label) in enumerate(zip(*bars(count, seed=count), strict=True)):
            Image.fromarray(pixels * np.uint16(16)).save(folder / split / f"{index}.png")
            rows.append(f"{index}.png,{NAMES[label]},{index % 5}")
        (folder / split / "metadata.csv").write_text("\n".join(rows), "cp1251")
    return folder


def test_a_model_is_trained_and_evaluated_on_deep_images_with_metadata(ap2, scans, tmp_path):
    options = ["--size", SIDE, "--epochs", 6, "--batch-size", 32, "--effort", 0.02, "--no-input-noise"]
    options += ["--arch", "convnet"]
    pixels = ["--white-level", 4080, "--no-antialias"]
    result = ap2("train", "--data", scans, "--out", tmp_path, *options, *pixels, *READING)
    assert result.exit_code == 0, result.output
    assert "train: 300 images in 3 classes: вдоль (100), косо (100), стоя (100)" in result.stderr
    manifest = json.loads((tmp_path / "1" / "manifest.json").read_text("utf-8"))
    assert (manifest["classes"], manifest["preprocessing"]["antialias"]) == (NAMES, False)
    deep, shallow = (
        Predictor.load(tmp_path).predict([scans / "test" / "0.png", bars(60, 60)[0][0]]).predictions
    )
    assert deep.probabilities == pytest.approx(shallow.probabilities, abs=1e-5)
    brief = ["--methods", "ap1", "--reference-images", 0, "--corrupted-images", 0, "--format", "json"]
    report = json.loads(ap2("evaluate", "--model", tmp_path, "--data", scans, *brief, *READING).stdout)
    assert report["images"] == 60
    assert report["methods"]["ap1"]["accuracy"] > 0.6


@pytest.mark.parametrize("command", ["calibrate", "evaluate", "diagnose"])
def test_the_other_commands_take_the_same_options(ap2, scans, command):
    result = ap2(command, "--data", scans, "--encoding", "cp1251", "--label-column", "kind")
    assert result.exit_code == 1
    assert "has no column 'kind'. Its columns are 'file_name', 'вид', 'смена'" in result.stderr


def test_export_takes_them_too(ap2, scans, tmp_path):
    model = "from torch import nn\nnet = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(100, 3))"
    (tmp_path / "reading_net.py").write_text(model)
    torch.save({"2.weight": torch.eye(3, 100), "2.bias": torch.zeros(3)}, tmp_path / "best.pt")
    (tmp_path / "classes.txt").write_text("\n".join(NAMES), "cp1251")
    result = ap2(
        *("export", f"{tmp_path}/reading_net.py:net", "--out", tmp_path / "out", *READING),
        *("--data", scans / "train"),
        *("--input-shape", "1,10,10", "--classes", tmp_path / "classes.txt", "--mean", 0.3, "--std", 0.2),
        *("--white-level", 4095, "--no-antialias", "--no-input-noise", "--effort", 0.02),
        *("--weights", tmp_path / "best.pt"),
    )
    assert result.exit_code == 0, result.output
    manifest = json.loads((tmp_path / "out" / "1" / "manifest.json").read_text("utf-8"))
    assert manifest["classes"] == NAMES
    assert (manifest["preprocessing"]["white_level"], manifest["preprocessing"]["antialias"]) == (4095, False)
