"""One logit as two classes, and the task that each source's ending gives."""

import numpy as np
import pytest
import torch
from torch import nn

import ap2zoo
from ap2serve import Predictor
from ap2serve.errors import Ap2Error
from ap2serve.tasks import open_bundle
from ap2zoo.ir.storage import read_network
from tests.zoo.frontends import test_huggingface as hub
from tests.zoo.frontends.test_onnx_files import Apply, saved
from tests.zoo.models import SHAPE, export, images, runtime_of, sampled
from tests.zoo.shapes import class_folders

NAMES = ["no", "yes"]
# Each with the op that the bundle's network ends in.
ONE_LOGIT = {
    "linear": (lambda: [nn.Flatten(), nn.Linear(100, 1)], "linear"),
    "no bias": (lambda: [nn.Flatten(), nn.Linear(100, 1, bias=False)], "linear"),
    "batch norm": (lambda: [nn.Flatten(), nn.Linear(100, 1), nn.BatchNorm1d(1).eval()], "linear"),
    "squeezed": (lambda: [nn.Flatten(), nn.Linear(100, 1), Apply(lambda x: x.squeeze(1))], "linear"),
    "convolution": (lambda: [nn.Conv2d(1, 1, 10), nn.Flatten()], "reshape"),
    "scaled": (lambda: [nn.Flatten(), nn.Linear(100, 1), Apply(lambda x: 2 * x)], "pad"),
}


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("kind", ONE_LOGIT)
def test_one_logit_keeps_its_probability_and_variance(kind, sigmoid, tmp_path):
    torch.manual_seed(0)
    layers, last_op = ONE_LOGIT[kind]
    logit, x = nn.Sequential(nn.Dropout(0.5), *layers()), 2 * images(3)
    truth = nn.Sequential(logit, nn.Sigmoid(), Apply(lambda p: p.view(-1)))
    version = export(truth if sigmoid else logit, tmp_path, classes=NAMES)
    runtime = runtime_of(version)
    assert read_network(open_bundle(version)).output.op == last_op
    plain = truth.eval()(x).detach()
    np.testing.assert_allclose(runtime.run(x.numpy(), "ap1").probabilities.T, [1 - plain, plain], atol=1e-5)
    samples = sampled(truth[0][0], x, 10_000).flatten(0, 1)
    samples = truth.eval()(samples).detach().view(-1, 3)
    for method in ("ap2", "mc-10000"):
        scores = runtime.run(x.numpy(), method)
        np.testing.assert_allclose(scores.probabilities[:, 1], samples.mean(0), atol=0.015)
        np.testing.assert_allclose(scores.variances.T**0.5, [samples.std(0)] * 2, rtol=0.04, atol=2e-3)


@pytest.mark.parametrize("noise", [[nn.Dropout(0.5)], []], ids=["dropout", "posterior"])
def test_one_logit_is_calibrated(noise, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 16), nn.ReLU(), *noise, nn.Linear(16, 1), nn.Sigmoid())
    data = class_folders(tmp_path / "data", 90, ["no", "no", "yes"])
    version = export(model, tmp_path / "out", classes=NAMES, calibration_data=data, effort=0.02)
    one, many = (
        runtime_of(version).run(images(4).numpy(), method, calibration="variance")
        for method in ("ap2", "mc-5000")
    )
    np.testing.assert_allclose(one.probabilities, many.probabilities, atol=0.02)
    np.testing.assert_allclose(one.variances**0.5, many.variances**0.5, rtol=0.15)


@pytest.mark.parametrize(("outputs", "task"), [(1, "classification"), (2, "multilabel")])
def test_an_onnx_file_that_ends_in_a_sigmoid(outputs, task, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(128, outputs), nn.Sigmoid())
    model[2].bias.data[-1] = -14  # where onnxruntime's own sigmoid is coarse
    file, x = saved(model, tmp_path, example=torch.zeros(2, *SHAPE)), images(3)
    runtime = runtime_of(export(file, tmp_path / "out", classes=NAMES, noise="head"))
    assert runtime.manifest.task == task
    found = runtime.run(x.numpy(), "ap1").probabilities[:, -outputs:]
    np.testing.assert_allclose(found, model(x).detach(), rtol=1e-4)


@pytest.mark.parametrize(
    ("names", "problem", "classes"),
    [
        (["rust"], None, ["not rust", "rust"]),
        (["rust", "dent"], "multi_label_classification", ["rust", "dent"]),
    ],
)
def test_a_transformers_config_gives_the_task(names, problem, classes, tmp_path):
    model = hub.resnet()
    model.config.id2label, model.config.problem_type = dict(enumerate(names)), problem
    model = type(model)(model.config).eval()
    folder, picture = hub.saved(tmp_path / "saved", model), hub.pictures()[0]
    reply = Predictor.load(ap2zoo.export(folder, tmp_path / "out", noise="head", input_noise=False)).predict(
        picture, method="ap1"
    )
    processor = hub.transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    expected = model(**processor(picture, return_tensors="pt")).logits.sigmoid()[0].tolist()
    assert reply.classes == classes
    assert reply.predictions[0].probabilities[-len(names) :] == pytest.approx(expected, abs=1e-4)
    hub.edit_config(folder, problem_type="regression")
    with pytest.raises(Ap2Error, match="trained for regression"):
        ap2zoo.export(folder, tmp_path / "out", noise="head")
