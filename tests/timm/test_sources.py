"""`ap2 export timm/NAME`, against timm's own transform and model."""

import numpy as np
import pytest
import timm
import torch
from click.testing import CliRunner
from matplotlib import cbook
from PIL import Image

from ap2serve import Predictor
from ap2serve.cli import main
from ap2serve.errors import Ap2Error
from ap2zoo.frontends.class_names import class_names
from ap2zoo.frontends.inputs import preprocessing_for
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.source import LoadOptions
from ap2zoo.training import backbones
from ap2zoo.training.recipe import Recipe
from tests.timm.models import RESNET, saved_locally
from tests.zoo.shapes import CLASSES, class_folders

TINY, SMALL = "test_resnet", {"input_size": (3, 32, 32)}
PHOTO = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def export(*words):
    result = CliRunner().invoke(main, ["export", *map(str, words), "--threads", "1"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return Predictor.load(result.stdout.strip())


def transform_of(model):
    return timm.data.create_transform(**timm.data.resolve_data_config(model=model))


@torch.no_grad()
def assert_answers_as(predictor, model):
    expected = model.eval()(transform_of(model)(Image.open(PHOTO))[None]).softmax(1)[0]
    (answer,) = predictor.predict([PHOTO], method="ap1", calibration="none").predictions
    np.testing.assert_allclose(answer.probabilities, expected, atol=1e-4)
    return answer


def test_a_real_pretrained_model(tmp_path):
    predictor = export(f"timm/{RESNET}", "--noise", "head", "--no-input-noise", "--out", tmp_path)
    answer = assert_answers_as(predictor, timm.create_model(RESNET, pretrained=True))
    classes = predictor.predict([PHOTO]).classes
    assert answer.label == "bow tie, bow-tie, bowtie"
    assert (classes[134], classes[517], len(set(classes))) == ("crane (134)", "crane (517)", 1000)


def test_weights_of_one_s_own_become_a_calibrated_bundle(tmp_path):
    model = timm.create_model(TINY, num_classes=3)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "best.pt")
    options = ["--arg", "num_classes=3", "--weights", tmp_path / "best.pt"]
    options += ["--data", class_folders(tmp_path / "photos", 90), "--effort", 0.01]
    predictor = export(f"timm/{TINY}", *options, "--classes", ",".join(CLASSES), "--out", tmp_path / "out")
    assert_answers_as(predictor, model)
    assert predictor.predict([PHOTO]).predictions[0].prediction_set


@pytest.mark.parametrize(
    "config",
    [{"crop_pct": 0.9}, {"crop_mode": "squash", "input_size": (3, 32, 24), "interpolation": "bilinear"}],
)
def test_preprocessing_and_names_are_timm_s_own(config, tmp_path):
    source = open_source(saved_locally(tmp_path, TINY, SMALL | config, CLASSES, num_classes=3), LoadOptions())
    ours, picture = preprocessing_for(source, {}), Image.open(PHOTO)
    np.testing.assert_allclose(
        ours.normalise(ours.pixels(picture)), transform_of(source.model)(picture), atol=1e-5
    )
    assert class_names(source, None) == CLASSES


@pytest.mark.parametrize("config", [{"crop_mode": "border"}, {"crop_pct": 1.15}])
def test_a_transform_that_pads_is_refused(config, tmp_path, caplog):
    name, ((key, value),) = saved_locally(tmp_path, TINY, SMALL | config), config.items()
    with pytest.raises(Ap2Error, match=f"{key}={value!r}.*--resize"):
        preprocessing_for(open_source(name, LoadOptions()), {})
    with pytest.raises(Ap2Error, match=f"{key}={value!r}.*--size"):
        backbones.pretrained(Recipe.chosen(name, 2000), 3)
    _, chosen = backbones.pretrained(Recipe.chosen(name, 2000, size=48), 3)
    assert (chosen.input_shape, "other pixels" in caplog.text) == ((3, 48, 48), True)


def test_a_model_without_a_trained_classifier_is_refused(tmp_path):
    with pytest.raises(Ap2Error, match=r"no classifier.*ap2 train --arch timm/"):
        open_source(saved_locally(tmp_path, TINY, num_classes=0), LoadOptions())
    with pytest.raises(Ap2Error, match="never loaded: 'fc"):
        open_source(saved_locally(tmp_path, TINY), LoadOptions({"num_classes": 5}))
