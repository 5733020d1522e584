"""`--noise`, from a model to its bundle's answers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2serve import Ap2Error, Predictor
from ap2serve.tasks import open_bundle
from ap2zoo.ir.anatomy import described_noise
from ap2zoo.ir.storage import read_network
from tests.zoo.models import CLASSES, Around, assert_ap1_is_the_model, dropped, export, images, runtime_of
from tests.zoo.shapes import class_folders

WITHOUT_DROPOUT = {
    "flattened": lambda: Around(lambda m, x: x.relu()),
    "with no rule": lambda: Around(lambda m, x: F.mish(x).cumsum(1).mean((2, 3))),
    "ending in a pool": lambda: nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 90)


def noise_of(version):
    bundle = open_bundle(version)
    return bundle.manifest.noise, list(described_noise(read_network(bundle)).values())


@pytest.mark.parametrize("kind", WITHOUT_DROPOUT)
def test_a_model_with_no_dropout_gets_a_posterior_that_one_pass_reproduces(kind, data, tmp_path):
    torch.manual_seed(0)
    model = WITHOUT_DROPOUT[kind]()
    version = export(model, tmp_path, calibration_data=data, effort=0.05, input_noise=None)
    assert noise_of(version) == ("posterior", ["a posterior over the last layer's weights"])
    runtime, x = runtime_of(version), images(3).numpy()
    assert_ap1_is_the_model(runtime, model)
    once, sampled = (runtime.run(x, method, calibration="variance") for method in ("ap2", "mc-20000"))
    np.testing.assert_allclose(np.sqrt(once.variances), np.sqrt(sampled.variances), rtol=0.1)
    np.testing.assert_allclose(once.probabilities, sampled.probabilities, atol=0.01)
    prediction = Predictor.load(version).predict(next(data.rglob("*.png"))).predictions[0]
    assert prediction.prediction_set
    assert prediction.novelty is not None


def test_input_noise_alone_is_joined_by_a_posterior_once_there_is_data(ap2, data, tmp_path):
    first = export(WITHOUT_DROPOUT["flattened"](), tmp_path, input_noise=True)
    assert noise_of(first) == ("input", [])
    for version in ("2", "3"):  # the second calibration replaces the first one's posterior
        result = ap2("calibrate", "--model", tmp_path, "--data", data, "--effort", 0.01)
        assert result.exit_code == 0, result.output
        assert noise_of(tmp_path / version) == ("posterior", ["a posterior over the last layer's weights"])
    fitted = open_bundle(tmp_path / "3").manifest.calibration
    assert fitted.temperatures.keys() == {"ap1", "ap2", "mc"}
    assert fitted.conformal_scores["ap2"]
    runtime, x = runtime_of(tmp_path / "3"), images(1).numpy()
    noisy = {"calibration": "none", "input_variance": 0.02}
    once, sampled = (runtime.run(x, method, **noisy) for method in ("ap2", "mc-20000"))
    np.testing.assert_allclose(once.logit_variances, sampled.logit_variances, rtol=0.08)


@pytest.mark.parametrize(
    ("middle", "rate"),
    [
        (lambda m, x: x.relu(), 0.1),
        (lambda m, x: F.dropout(F.mish(dropped(m, x)), 0.35, m.training), 0.35),
        (lambda m, x: F.mish(dropped(m, x)), 0.1),
    ],
)
def test_head_keeps_or_inserts_dropout_before_the_last_layer_alone(middle, rate, tmp_path):
    model = Around(middle)
    version = export(model, tmp_path, noise="head")
    assert noise_of(version) == ("head", [f"dropout at rate {rate}"])
    assert_ap1_is_the_model(runtime_of(version), model)


def test_posterior_switches_the_models_own_dropout_off(data, tmp_path):
    version = export(Around(dropped), tmp_path, noise="posterior", calibration_data=data, effort=0.01)
    assert noise_of(version) == ("posterior", ["a posterior over the last layer's weights"])


def test_noise_that_meets_a_layer_with_no_rule_gives_way_to_a_posterior(data, tmp_path):
    model, options = Around(lambda m, x: F.mish(dropped(m, x))), {"calibration_data": data, "effort": 0.01}
    assert noise_of(export(model, tmp_path, **options))[0] == "posterior"
    with pytest.raises(Ap2Error, match="no moment rule"):
        export(model, tmp_path, noise="dropout", **options)


def test_most_classes_may_have_no_calibration_image(data, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 200))
    names = [*CLASSES, *map(str, range(197))]
    version = export(model, tmp_path, classes=names, calibration_data=data, effort=0.01)
    assert len(open_bundle(version).manifest.calibration.conformal_scores["ap2"]) == 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "calibration images(.|\n)*--noise head"),
        ({"noise": "posterior", "input_noise": True}, "--noise head"),
        ({"noise": "dropout"}, "has no dropout"),
        ({"noise": "laplace"}, "one of auto, dropout, posterior, head"),
        ({"noise": "head", "noise_from": "conv"}, "Leave out --noise-from"),
    ],
)
def test_refusals_name_the_way_out(options, message, tmp_path):
    with pytest.raises(Ap2Error, match=message):
        export(WITHOUT_DROPOUT["flattened"](), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
