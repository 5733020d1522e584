"""Layers with no rule may come before the first dropout."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ap2serve.errors import OptionError
from ap2serve.tasks import open_bundle
from tests.zoo.models import (
    Around,
    assert_ap1_is_the_model,
    dropped,
    export,
    images,
    runtime_of,
    sampled,
)
from tests.zoo.shapes import class_folders


def attend(m, x):
    """A vision transformer in small, whose dropout is on a branch, so that two tensors leave the stem."""
    with torch.no_grad():
        tokens = torch.cat([m.token.expand(x.shape[0], -1, -1), F.mish(x).flatten(2).transpose(1, 2)], 1)
    tokens = m.encoder(tokens)
    return tokens[:, 0] + dropped(m, tokens.softmax(1).square().sum(1) * 10)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(4, 2, 128, dropout=0.0, batch_first=True)
    return Around(attend, encoder=encoder, token=nn.Parameter(torch.randn(1, 1, 4)))


@pytest.fixture(scope="module")
def version(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("vit"), input_noise=None)


def test_a_transformer_with_a_dropout_head_follows_the_model(model, version):
    runtime, x = runtime_of(version), images(2)
    assert_ap1_is_the_model(runtime, model)
    truth = sampled(model, x, 2000).std(0)
    for method in ("ap2", "mc-2000"):
        np.testing.assert_allclose(np.sqrt(runtime.run(x.numpy(), method).logit_variances), truth, rtol=0.08)


def test_it_offers_no_input_noise(version):
    with pytest.raises(OptionError, match="cannot propagate input noise"):
        runtime_of(version).run(images(1).numpy(), "ap2", input_variance=0.01)


def test_its_files_run_on_stock_onnxruntime_and_name_no_source_file(version):
    feeds = {"input": images(3).numpy(), "temperature": np.ones(1, np.float32)}
    (found,) = onnxruntime.InferenceSession(version / "ap2.onnx").run(["variances"], feeds)
    np.testing.assert_allclose(found, runtime_of(version).run(feeds["input"], "ap2").variances, atol=1e-5)
    assert not any(b".py" in content for content in open_bundle(version).files.values())


def test_it_is_recalibrated_from_the_bundle_alone(ap2, version, tmp_path):
    data = class_folders(tmp_path / "data", 45)
    result = ap2(
        "calibrate", "--model", version, "--data", data, "--out", tmp_path / "new", "--effort", 0.002
    )
    assert result.exit_code == 0, result.output
    old, new = (runtime_of(path) for path in (version, tmp_path / "new" / "1"))
    x = images(2).numpy()
    assert new.manifest.capabilities.novelty
    np.testing.assert_allclose(
        *(r.run(x, "ap1", calibration="none").probabilities for r in (old, new)), atol=1e-6
    )
