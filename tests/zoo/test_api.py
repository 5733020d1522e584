"""`ap2zoo.export` on models as they come."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import ap2zoo
from ap2serve import Predictor
from ap2serve.errors import OptionError
from ap2serve.tasks import open_bundle
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.anatomy import noise_sources
from tests.zoo.models import SHAPE, Around, assert_ap1_is_the_model, dropped, export, images, runtime_of
from tests.zoo.shapes import class_folders


def normalised():
    model = Around(
        lambda m, x: x + m.drop(m.norm(x).relu_()), norm=nn.BatchNorm2d(4), drop=nn.Dropout2d(0.25)
    )
    model(3 * images(8) + 1)
    return model


def test_the_mode_does_not_matter_and_the_model_is_left_alone(tmp_path):
    model, checksums = normalised(), []
    for training in (True, False):
        model.train(training).norm.train(not training)
        state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
        random = torch.get_rng_state()
        version = export(model, tmp_path)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert [module.training for module in model.modules()] == modes
        assert torch.equal(torch.get_rng_state(), random)
        checksums.append(open_bundle(version).manifest.checksums)
    assert checksums[0] == checksums[1]
    assert_ap1_is_the_model(runtime_of(version), model)


def test_export_prints_what_it_found(tmp_path, capsys):
    export(
        normalised(), tmp_path / "out", calibration_data=class_folders(tmp_path / "data", 45), effort=0.002
    )
    printed = capsys.readouterr().out
    assert "drop: channel dropout at rate 0.25" in printed
    assert float(re.search(r"ap1 is within (\S+) of", printed)[1]) < 1e-4
    assert re.search(r"stands in for \D+ \d+ random samples of the network \(rough: only \d+ images", printed)
    assert re.search(r"takes [\d.]+ ms of one core here, which is [\d.]+ plain passes", printed)


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.body, self.ending = Around(dropped), ending

    def forward(self, x):
        return self.ending(self, self.body(x))


@pytest.mark.parametrize(
    "ending",
    [
        lambda m, x: F.log_softmax(x, dim=1),
        lambda m, x: x.softmax(-1),
        lambda m, x: x.softmax(1).log(),
        lambda m, x: x if m.training else x.softmax(1),
        lambda m, x: (x, F.mish(x).cumsum(0)) if m.training else x,
        lambda m, x: {"features": x.sin(), "logits": x},
    ],
    ids=["log-softmax", "softmax", "log of softmax", "softmax in eval", "auxiliary head", "dict"],
)
def test_the_logits_are_found(ending, tmp_path):
    model = Ending(ending)
    assert_ap1_is_the_model(runtime_of(export(model, tmp_path)), model.body)


def test_dropout_that_stays_on_in_evaluation_is_off_in_ap1(tmp_path):
    always = Around(lambda m, x: F.dropout(x, 0.2, training=True))
    assert_ap1_is_the_model(runtime_of(export(always, tmp_path)), Around(dropped))


def test_a_wrapped_and_pruned_model_in_double_precision_exports(tmp_path):
    from torch.nn.utils import prune

    model = Around(dropped)
    prune.l1_unstructured(model.conv, "weight", 0.5)
    version = export(nn.DataParallel(model.double()), tmp_path)
    assert model.classifier.weight.dtype == torch.float64
    assert_ap1_is_the_model(runtime_of(version), model.float())


def test_preprocessing_reaches_the_server(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(48, 3)).eval()
    options = {
        "resize": 6,
        "crop": 4,
        "interpolation": "bicubic",
        "channel_order": "bgr",
        "background": (9, 99, 199),
    }
    version = export(model, tmp_path, input_shape=(3, 4, 4), mean=[0.1, 0.2, 0.3], std=0.5, **options)
    pixels = np.random.default_rng(0).integers(256, size=(12, 20, 4), dtype=np.uint8)
    pixels[..., 3] = 255 * (pixels[..., 3] > 99)
    opaque = Image.fromarray(np.where(pixels[..., 3:], pixels[..., :3], np.uint8([9, 99, 199])))
    seen = np.asarray(opaque.resize((10, 6), Image.Resampling.BICUBIC))[1:5, 3:7, ::-1]
    inputs = torch.tensor((seen / 255 - [0.1, 0.2, 0.3]) / 0.5).float().permute(2, 0, 1)
    reply = Predictor.load(version).predict([Image.fromarray(pixels)], method="ap1")
    np.testing.assert_allclose(
        reply.predictions[0].probabilities, model(inputs[None]).softmax(1)[0].detach(), atol=1e-5
    )


def test_input_noise_alone_never_gives_zero_variances(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 3))
    runtime, x = runtime_of(export(model, tmp_path, input_noise=True)), images(1)
    with pytest.raises(OptionError, match="no dropout"):
        runtime.run(x.numpy(), "ap2")
    found = runtime.run(x.numpy(), "ap2", input_variance=0.01).logit_variances
    samples = model(x + images(4000, seed=1) * 0.1 / 0.2).detach()
    np.testing.assert_allclose(np.sqrt(found[0]), samples.std(0), rtol=0.05)


def test_a_network_that_input_noise_overflows_is_exported_without_it(tmp_path, capsys):
    model = Around(lambda m, x: dropped(m, (x * 1e20).clamp(-1, 1)))
    runtime = runtime_of(export(model, tmp_path, input_noise=None))
    assert not runtime.manifest.capabilities.input_noise
    assert "Warning: Input noise is not offered" in capsys.readouterr().out
    assert_ap1_is_the_model(runtime, model)


@pytest.mark.parametrize(
    ("options", "sites"),
    [
        ({}, [("classifier.0", [64])]),
        ({"after": ["*.1", "conv"], "channels": True}, [("conv.1", [4, 1, 1]), ("block.1.1", [4, 1, 1])]),
    ],
)
def test_dropout_is_inserted_into_a_copy(options, sites):
    model = Around(lambda m, x: m.block(x), block=nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())).eval()
    before = repr(model)
    changed = ap2zoo.insert_dropout(model, 0.3, **options)
    assert repr(model) == before
    assert torch.equal(changed(images(2)), model(images(2)))
    assert [
        (site.name, site.attributes["mask_shape"]) for site in noise_sources(trace(changed, SHAPE))
    ] == sites


def test_a_pattern_that_fits_nothing_is_refused():
    with pytest.raises(ModelError, match=r"'layer1'.*'conv', 'classifier'"):
        ap2zoo.insert_dropout(Around(dropped), 0.2, after=["conv", "layer1"])


def test_a_wrapper_may_pass_on_any_arguments(tmp_path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Around(dropped)

        def forward(self, *inputs, **options):
            return self.inner(*inputs, **options)

    assert_ap1_is_the_model(runtime_of(export(Wrapper(), tmp_path)), Wrapper())
