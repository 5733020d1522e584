"""`ap2 export`, and the files that it reads."""

import os
import sys

import pytest
import torch
from PIL import Image

from ap2serve.errors import DataError
from ap2zoo.errors import ModelError
from ap2zoo.frontends.class_names import read_classes
from ap2zoo.frontends.loading import build_model, open_source
from ap2zoo.frontends.source import LoadOptions
from tests.zoo.models import assert_ap1_is_the_model, runtime_of
from tests.zoo.shapes import CLASSES, class_folders

SOURCE = """
import torch
from torch import nn

def net(classes=2, activation="Tanh"):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), getattr(nn, activation)(), nn.Linear(100, classes))

class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

ready, number = Net(), lambda: 7

def loaded(keys=("weight", "bias")):
    model = Net()
    model.load_state_dict({key: torch.ones(getattr(model, key).shape) for key in keys}, strict=False)
    return model

def trained():
    model = Net()
    model(torch.ones(3)).square().sum().backward()
    torch.optim.Adam(model.parameters()).step()
    return model

def seeded():
    torch.manual_seed(0)
    return nn.ParameterList([nn.init.trunc_normal_(torch.empty(3)), 0.02 * torch.randn(3).double()])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "their_model.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("their_model", None)


def test_a_model_and_its_weights_become_a_bundle(ap2, tmp_path):
    model = build_model("their_model:net", {"classes": 3, "activation": "GELU"})
    torch.save(model.state_dict(), "weights.pt")
    result = ap2(
        *(
            "export",
            "their_model.py:net",
            "--arg",
            "classes=3",
            "--arg",
            "activation=GELU",
            "--weights",
            "weights.pt",
        ),
        *(
            "--input-shape",
            "1,10,10",
            "--classes",
            "a, b,c",
            "--mean",
            "0.3",
            "--std",
            "0.2",
            "--resize",
            "12",
        ),
        *("--no-input-noise", "--threads", 1, "--out", "mine"),
    )
    assert (result.exit_code, result.stdout) == (0, f"mine{os.sep}1\n"), result.output
    assert "1: dropout at rate 0.1" in result.stderr
    runtime = runtime_of(tmp_path / "mine" / "1")
    assert (runtime.manifest.classes, runtime.manifest.preprocessing.resize) == (["a", "b", "c"], 12)
    assert_ap1_is_the_model(runtime, model)


def test_cut_outs_need_to_be_told_what_the_model_saw_of_them(ap2, tmp_path):
    photos = class_folders(tmp_path / "photos", 60)
    for file in photos.rglob("*.png"):
        picture = Image.open(file).convert("LA")
        picture.putalpha(128)
        picture.save(file)
    torch.save(build_model("their_model:net", {"classes": 3}).state_dict(), "weights.pt")
    words = ["export", "their_model.py:net", "--arg", "classes=3", "--weights", "weights.pt", "--out", "mine"]
    words += ["--input-shape", "1,10,10", "--classes", ",".join(CLASSES), "--mean", 0, "--std", 1]
    assert "--background none" in ap2(*words, "--data", photos).stderr
    assert not (tmp_path / "mine").exists()
    assert ap2(*words, "--background", "none", "--no-input-noise").exit_code == 0
    assert runtime_of(tmp_path / "mine" / "1").manifest.preprocessing.background is None


@pytest.mark.parametrize("path", ["their_model:Net", "their_model.py:ready"])
def test_a_class_or_an_instance_may_be_named(path):
    assert build_model(path, {}).weight.shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "random"),
    [
        ("Net", {}, "'weight', 'bias'"),
        ("ready", {}, "'weight', 'bias'"),
        ("seeded", {}, "'0', '1'"),
        ("loaded", {"keys": ["weight"]}, "'bias'"),
    ],
)
def test_weights_that_were_never_loaded_are_refused(name, arguments, random):
    with pytest.raises(ModelError, match=f"never loaded: {random}. .*--weights"):
        open_source(f"their_model.py:{name}", LoadOptions(arguments))


@pytest.mark.parametrize("name", ["loaded", "trained"])
def test_a_function_may_bring_its_own_weights(name):
    assert open_source(f"their_model.py:{name}", LoadOptions()).name == "Net"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("their_model", "no import path"),
        ("their_modle:net", "No module named 'their_modle'"),
        ("missing.py:net", "No such file"),
        ("their_model:nte", "no attribute 'nte'"),
        ("their_model:number", "gives a int"),
    ],
)
def test_a_bad_import_path_is_explained(path, message):
    with pytest.raises(ModelError, match=message):
        build_model(path, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_names_are_read_from_any_editor_s_file(encoding, tmp_path):
    (tmp_path / "classes.txt").write_bytes("crème brûlée \r\ntench,\xa0Tinca tinca\r\n\r\n".encode(encoding))
    assert read_classes("classes.txt") == ["crème brûlée", "tench, Tinca tinca"]


@pytest.mark.parametrize(
    "text",
    [
        "0 red\n1 sea, green\n2 blue",
        "1. red\n2. sea, green\n3. blue",
        'id,name\n2,blue,\n0,red,\n1,"sea, green",\n,,',
        'Classes\n"id";"name"\n"0.0";"red"\n"1.0";"sea, green"\n"2.0";"blue"',
        "red\t0\nblue\t2\nsea, green\t1",
        "names:\n  0: red\n  1: sea, green\n  2: blue",
        "{0: 'red',\n 1: 'sea, green',\n 2: 'blue'}",
        '["red", "sea, green", "blue"]',
        '{"blue": 2, "red": 0, "sea, green": 1}',
        '{"id2label": {"2": "blue", "0": "red", "1": "sea, green"}, "pruned": null}',
    ],
)
def test_a_class_file_may_number_its_names(text, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    assert read_classes("classes.txt") == ["red", "sea, green", "blue"]


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["grade 0", "grade 1"],
        ["Boeing 737", "Airbus 320"],
        ["0", "1", "10", "2"],
        ["0_b", "1_a"],
    ],
)
def test_numbers_that_belong_to_the_names_stay(names, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert read_classes("classes.txt") == names


@pytest.mark.parametrize(
    "text",
    [
        "0,a\n2,b",
        "0,a\n0,b",
        "1 a\n10 b\n2 c",
        "0,x,a\n1,y,b",
        "{'a', 'b'}",
        '{"a": "b"}',
        '["a", null]',
        "[" * 9999,
    ],
    ids=range(8),
)
def test_a_class_file_with_no_certain_order_is_refused(text, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(DataError, match="as a JSON list"):
        read_classes("classes.txt")


def test_a_class_name_with_a_control_character_is_refused():
    with pytest.raises(DataError, match="control characters"):
        read_classes("cat,dog\0")


def test_a_missing_class_file_is_not_taken_for_a_class():
    with pytest.raises(DataError, match=r"classes\.txt cannot be read"):
        read_classes("classes.txt")


def test_names_that_a_file_repeats_get_their_index(tmp_path):
    (tmp_path / "classes.txt").write_text("tench\ncrane\nhen\ncrane\n")
    assert read_classes("classes.txt") == ["tench", "crane (1)", "hen", "crane (3)"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["their_model.py:loaded"], "Give --input-shape, --mean, --std."),
        (
            ["their_model.py:loaded", "--input-shape", "1,10,10", "--mean", "0", "--std", "1"],
            "Give --classes",
        ),
        (["microsoft/resnet-50"], "hf/OWNER/NAME"),
        (["their_model.py"], "file.py:name"),
        (["best.pt"], "--weights best.pt"),
        (["."], "no config.json"),
        (["saved/model.safetensors"], "name its folder: saved"),
        (["their_model.py:net", "--classes", "rust"], "A single logit takes two names"),
        (["x" * 5000], "names no model"),
    ],
)
def test_what_is_missing_is_named(words, message, ap2, tmp_path):
    (tmp_path / "saved").mkdir()
    for name in ("best.pt", "saved/config.json", "saved/model.safetensors"):
        (tmp_path / name).touch()
    result = ap2("export", *words, "--out", "mine")
    assert (result.exit_code > 0, message in result.stderr) == (True, True), result.output
