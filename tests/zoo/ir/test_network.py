"""A traced module, run as AP1, AP2 and by sampling, against the module itself."""

import numpy as np
import pytest
import torch
from torch import nn

from ap2serve.bundle.preprocessing import Preprocessing
from ap2zoo import architectures
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.ir.storage import read_network
from ap2zoo.ir.translations import TRANSLATIONS
from ap2zoo.moments.base import Moments
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.assembly import assemble
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.publishing import publish
from ap2zoo.publish.reference import verify
from ap2zoo.tasks.classification import CLASSIFICATION

ODD_SHAPE = (3, 13, 11)
PREPROCESSING = Preprocessing(input_shape=ODD_SHAPE, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
PIXELS = np.random.default_rng(0).integers(256, size=(3, *ODD_SHAPE), dtype=np.uint8)


def with_random_norms(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (norm.weight.data, norm.bias.data, norm.running_mean):
                values.normal_()  # negative scales too, which must not pass through a max pool
            norm.running_var.uniform_(0.5, 2)
    return model.eval()


@pytest.fixture(scope="module")
def odd_network():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 5, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.BatchNorm2d(5)),
        *(nn.Conv2d(5, 7, 3, padding=1), nn.LeakyReLU(0.1), nn.MaxPool2d(2), nn.Dropout2d(0.1)),
        *(
            nn.MaxPool2d(3, 1, 1),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.Flatten(),
            nn.Linear(63, 4),
        ),
    )
    return simplify(trace(with_random_norms(model), ODD_SHAPE))


@pytest.mark.parametrize("name", ["convnet", "lenet5", "all-cnn"])
@torch.no_grad()
def test_ap1_equals_the_module_before_and_after_simplifying(name):
    torch.manual_seed(0)
    model, x = (
        with_random_norms(architectures.build(name, architectures.Plan((1, 16, 17), 4, 0.2))),
        torch.randn(3, 1, 16, 17),
    )
    traced = trace(model, (1, 16, 17))
    for network in (traced, simplify(traced)):
        torch.testing.assert_close(run_plain(network, {INPUT: x})[network.output.name], model(x))


@torch.no_grad()
def test_ap2_and_sampling_match_the_modules_own_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 30), nn.ReLU(), nn.Dropout(0.4), nn.Linear(30, 3))
    network, x = trace(model, (1, 2, 2)), torch.randn(1, 1, 2, 2)
    many = x.expand(50_000, -1, -1, -1)
    own = model.train()(many)
    values = run_moments(network, {INPUT: Moments(x)})
    sampled = run_plain(network, {INPUT: many}, TorchSampler())[network.output.name]
    for mean, variance in (values[network.output.name][:2], (sampled.mean(0), sampled.var(0))):
        torch.testing.assert_close(mean.flatten(), own.mean(0), atol=0.01, rtol=0)
        torch.testing.assert_close(variance.flatten(), own.var(0), atol=0, rtol=0.05)
    assert values["2"].variance is None


@pytest.mark.parametrize("kernels", ["", "onnx-functions"])
def test_torch_agrees_with_kernels_and_functions_at_odd_sizes(odd_network, tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("AP2_KERNELS", kernels)
    task = Classifier(odd_network, CLASSIFICATION, PREPROCESSING, list("abcd"))
    bundle = assemble(task, tmp_path)
    runtime = verify(bundle, task, PIXELS)
    assert (runtime.kernels == "onnx-functions") == bool(kernels)
    inputs = PREPROCESSING.normalise(PIXELS)
    network = read_network(bundle)
    expected = run_moments(network, {INPUT: Moments(torch.from_numpy(inputs))})[network.output.name]
    found = runtime.run(inputs, "ap2")
    np.testing.assert_allclose([found.logit_means, found.logit_variances], expected[:2], rtol=1e-4, atol=1e-5)


def test_a_graph_that_disagrees_with_torch_is_not_written(odd_network, tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "square", lambda onnx, x: onnx.op("Abs", x))
    with pytest.raises(ModelError, match="disagrees with torch"):
        publish(
            Classifier(odd_network, CLASSIFICATION, PREPROCESSING, list("abcd")),
            tmp_path,
            None,
            CalibrationOptions(),
        )
    assert list(tmp_path.iterdir()) == []
