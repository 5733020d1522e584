"""The models that ship with the package."""

from pathlib import Path

import numpy as np
import pytest

from ap2serve import Predictor
from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.registry import Registry
from ap2serve.serving.settings import Settings
from ap2serve.tasks import open_bundle

NAMES = ["cifar10", "fashion-mnist", "mnist"]


@pytest.mark.parametrize("name", NAMES)
def test_each_is_small_has_a_card_and_is_served_by_name(name):
    folder = resolve(name)
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 10_000_000
    assert "ap2 train --data" in (folder.parent / "README.md").read_text()
    registry = Registry(Settings(models=(Path(name),)), choose_device("cpu", 1), Metrics())
    assert (registry.default, registry.refused) == (name, {})
    assert list(registry.models[name]) == [2]


def drawn_digits():
    one, seven = both = np.zeros((2, 28, 28), np.uint8)
    one[4:24, 13:16] = seven[7:10, 7:21] = 255
    for row in range(10, 25):
        seven[row, 22 - row // 2 : 25 - row // 2] = 255
    return both


def test_mnist_reads_drawn_digits():
    predictions = Predictor.load("mnist", threads=1).predict(list(drawn_digits())).predictions
    assert [prediction.label for prediction in predictions] == ["1", "7"]


@pytest.mark.parametrize("name", NAMES)
def test_each_has_every_fit(name):
    fits = open_bundle(resolve(name)).manifest.calibration
    assert fits.accuracy_estimate and fits.decisions and fits.conformal_classes and fits.ap1_novelty_quantiles


@pytest.mark.parametrize("method", ["ap1", "ap2"])
def test_mnist_flags_dark_digits_on_white(method):
    predictor = Predictor.load("mnist", threads=1)
    pictures = [*drawn_digits(), *(255 - drawn_digits())]
    predictions = predictor.predict(pictures, method=method).predictions
    assert all(prediction.unfamiliar for prediction in predictions[2:])
    assert not all(prediction.unfamiliar for prediction in predictions[:2])
