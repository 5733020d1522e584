"""Training part of a network, on data as people have it. tests/timm does so with real backbones."""

import logging
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2zoo.calibration.parts import divide
from ap2zoo.data.images import Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import freezing, loop
from ap2zoo.training.preparation import Prepared, prepare
from ap2zoo.training.recipe import Recipe
from tests.zoo.models import SHAPE, Around, dropped
from tests.zoo.shapes import bars, class_folders

PREPROCESSING = Preprocessing(input_shape=SHAPE, mean=(0.3,), std=(0.2,))


@pytest.fixture(scope="module")
def network():
    """The last stage is a residual block that halves the resolution."""
    first = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    last = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 2, 2), nn.BatchNorm2d(8))

    def middle(m, x):
        x = m.first(x)
        return dropped(m, m.last(x) + m.shortcut(x))

    return trace(Around(middle, first=first, last=last, shortcut=nn.Conv2d(4, 8, 1, 2)), SHAPE)


def trained(network, folder, data=None, **choices):
    pixels, labels = bars(48, seed=0)
    data = data or Pixels(pixels[:, None], labels.astype(np.int64))
    recipe = Recipe(**{"epochs": 2, "batch_size": 16} | choices)
    return loop.train(Prepared(network, PREPROCESSING, data, data.take(slice(4))), recipe, SOFTMAX, folder)


def test_a_backbone_whose_weights_changed_starts_a_new_run(network, tmp_path):
    changed = replace(network, weights=network.weights | {"conv.bias": network.weights["conv.bias"] + 1})
    options = {"arch": "timm/local-dir:mine", "tune": "head", "epochs": 1}
    for backbone, checkpoints in ((network, 1), (network, 1), (changed, 2)):
        after = trained(backbone, tmp_path, **options).weights
        assert len(list(tmp_path.iterdir())) == checkpoints
    torch.testing.assert_close(after, trained(changed, tmp_path / "fresh", **options).weights)


@pytest.mark.parametrize(
    ("tune", "changed"),
    [
        ("head", {"classifier"}),
        ("last-stage", {"classifier", "last", "shortcut"}),
        ("all", {"classifier", "last", "shortcut", "first", "conv"}),
    ],
)
def test_only_the_chosen_layers_change(network, tmp_path, tune, changed):
    after = trained(network, tmp_path, tune=tune).weights
    assert {
        key.split(".")[0] for key in after if not torch.equal(after[key], network.weights[key])
    } == changed


@pytest.mark.parametrize("free_bytes", [10**12, 0], ids=["cached on disk", "not cached"])
def test_data_beyond_memory_gives_the_same_weights(network, tmp_path, monkeypatch, free_bytes):
    expected = trained(network, tmp_path / "memory", tune="last-stage").weights
    usage, maps, on_disk = freezing.shutil.disk_usage(tmp_path), [], freezing.disk_array
    monkeypatch.setattr(freezing, "_MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(freezing.shutil, "disk_usage", lambda _: usage._replace(free=free_bytes))
    monkeypatch.setattr(
        freezing, "disk_array", lambda shape, dtype: maps.append(shape) or on_disk(shape, dtype)
    )
    found = trained(network, tmp_path / "disk", tune="last-stage").weights
    assert bool(maps) == bool(free_bytes)
    logits = [
        run_plain(type(network)(SHAPE, network.nodes, weights), {INPUT: torch.ones(1, *SHAPE)})["classifier"]
        for weights in (found, expected)
    ]
    torch.testing.assert_close(*logits, atol=0.01, rtol=0)


def test_a_large_part_of_the_pixels_stays_on_disk(tmp_path, monkeypatch):
    data, rows = open_data(class_folders(tmp_path, 9)), np.array([7, 2, 4])
    expected = data.main.load(PREPROCESSING, data.classes).values[rows]
    monkeypatch.setattr("ap2zoo.data.images._MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr("ap2zoo.data.images._MOST_COPIED_BYTES", 0)
    part = data.main.load(PREPROCESSING, data.classes).take(rows).values
    assert isinstance(part.whole.base.base, mmap.mmap)
    np.testing.assert_array_equal(part[:], expected)


@pytest.mark.parametrize(("balance", "odds"), [(False, [0.8, 0.1, 0.1]), (True, [1 / 3] * 3)])
def test_balancing_takes_the_classes_odds_out(network, tmp_path, balance, odds):
    alike = Pixels(np.zeros((40, *SHAPE), np.uint8), np.repeat([0, 1, 2], [32, 4, 4]))
    after = trained(
        network, tmp_path, alike, tune="head", epochs=120, batch_size=40, learning_rate=0.05, balance=balance
    )
    inputs = torch.from_numpy(PREPROCESSING.normalise(alike.values[:1]))
    np.testing.assert_allclose(run_plain(after, {INPUT: inputs})["classifier"].softmax(1)[0], odds, atol=0.05)


def test_a_small_unbalanced_set_leaves_enough_for_calibration(tmp_path, caplog):
    data = class_folders(tmp_path, 150, names=["10", "2", "1"])
    for file in sorted((data / "2").iterdir())[2:]:
        file.unlink()
    with caplog.at_level(logging.WARNING):
        prepared = prepare(open_data(data), Recipe(size=8))
    assert "'2' only 2" in caplog.text
    assert set(prepared.training.labels) == {0, 1, 2}
    assert sum(map(len, divide(prepared.validation)[:2])) >= 40
    next((data / "2").iterdir()).unlink()
    with pytest.raises(DataError, match="only one item of '2'"):
        prepare(open_data(data), Recipe(size=8))


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--arch", "timm/resnet18"], "'.[zoo,timm]'"), (["--tune", "head"], "not pretrained")],
)
def test_train_says_what_is_missing(ap2, bars_data, tmp_path, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    result = ap2("train", "--data", bars_data, "--out", tmp_path, *options)
    assert (result.exit_code, message in result.output) == (1, True)
