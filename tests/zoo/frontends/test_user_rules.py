"""`ap2zoo.rule`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ap2zoo
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.frontends.pytorch.user_rules import USER_RULES
from tests.zoo.models import SHAPE, Around, assert_ap1_is_the_model, dropped, export, images, runtime_of
from tests.zoo.shapes import class_folders


@pytest.fixture(autouse=True)
def no_rule_outlives_its_test():
    yield
    USER_RULES.clear()


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.pitch = nn.Parameter(torch.linspace(0.5, 2, 4))

    def forward(self, x):
        pitch = self.pitch.view(-1, 1, 1)
        return x + torch.sin(pitch * x) ** 2 / pitch


class RowSums(nn.Module):
    def forward(self, x):
        return x.view(x.shape[0], 16, -1).sum(2)


def register_all():
    ap2zoo.rule(nn.Mish, elementwise=True)
    ap2zoo.rule(Snake, elementwise=True)
    ap2zoo.rule(F.softshrink, elementwise=True)

    @ap2zoo.rule(torch.exp)
    def exp(layer, mean, variance):
        result = layer(mean + variance / 2)
        return result, result.square() * variance.expm1()

    @ap2zoo.rule(RowSums)
    def row_sums(layer, mean, variance):
        return layer(mean), 4 * layer(variance)  # wrong on purpose, to tell it from the built-in rules


LAYERS = [nn.Mish(inplace=True), Snake(), lambda x: F.softshrink(x, 0.3), torch.exp]


@pytest.mark.parametrize("layer", [*LAYERS, RowSums()], ids=["Mish", "Snake", "softshrink", "exp", "RowSums"])
@torch.no_grad()
def test_a_rule_decides_the_served_variances(layer, tmp_path):
    register_all()
    model = Around(lambda m, x: m.layer(x), layer=layer)
    model.conv.stride, model.conv.kernel_size = (3, 3), (1, 1)
    model.conv.weight = nn.Parameter(torch.ones(4, 1, 1, 1))
    model.classifier.weight.copy_(torch.eye(3, model.classifier.in_features))  # units that share no pixel
    runtime, x = runtime_of(export(model, tmp_path, input_noise=True)), images(1)
    assert_ap1_is_the_model(runtime, model)
    scores = runtime.run(x.numpy(), "ap2", input_variance=0.01, calibration="none")
    samples = model(x + images(8000, seed=1) * 0.1 / 0.2)
    np.testing.assert_allclose(scores.logit_means[0], samples.mean(0), atol=0.05)
    factor = 2 if isinstance(layer, RowSums) else 1
    np.testing.assert_allclose(np.sqrt(scores.logit_variances[0]), factor * samples.std(0), rtol=0.06)


def test_a_bundle_is_recalibrated_without_its_rules(ap2, tmp_path):
    register_all()
    model = Around(lambda m, x: m.snake(dropped(m, x).exp()), snake=Snake())
    version = export(model, tmp_path / "out")
    USER_RULES.clear()
    result = ap2(
        "calibrate", "--model", version, "--data", class_folders(tmp_path / "data", 45), "--effort", 0.002
    )
    assert result.exit_code == 0, result.output
    assert (tmp_path / "out" / "2").is_dir()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (None, "mixes units"),
        (lambda layer, mean, variance: mean, "must return a mean and a variance"),
        (lambda layer, mean, variance: (mean, variance.lgamma()), "uses lgamma"),
        (lambda layer, mean, variance: (mean, layer.missing), "its rule fails.*missing"),
    ],
)
def test_a_faulty_rule_is_refused_at_its_layer(formula, message):
    class Centre(nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    ap2zoo.rule(Centre)(formula) if formula else ap2zoo.rule(Centre, elementwise=True)
    with pytest.raises(ModelError, match=rf"centre \(Centre.*{message}"):
        trace(Around(lambda m, x: m.centre(dropped(m, x)), centre=Centre()), SHAPE)


def test_a_rule_for_a_plain_python_function_is_refused():
    with pytest.raises(ModelError, match="Put a function of your own in a module"):
        ap2zoo.rule(register_all)
