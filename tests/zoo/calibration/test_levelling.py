"""Levelling, and the calibration of whole transformers, against torch's own samples of other images."""

import numpy as np
import pytest
import torch
import transformers

from ap2zoo.calibration.levelling import levelled
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import UNTUNED, Tuning, run_moments
from ap2zoo.moments.base import Moments
from ap2zoo.passes.simplify import simplify
from tests.zoo.models import SHAPE, images, runtime_of, sampled
from tests.zoo.shapes import CLASSES, SIDE, bars, class_folders
from tests.zoo.tiny_vit import WIDTH, Block, Transformer


@torch.no_grad()
def test_it_mends_a_branch_that_cancels_the_noise_of_its_stream():
    torch.manual_seed(0)
    cancelling = Block(0, 0)
    _, up, _, down, _ = cancelling.mlp
    up.weight.copy_(torch.cat([torch.eye(WIDTH), -torch.eye(WIDTH)]))
    down.weight.copy_(up.weight.T * -0.5)
    model, x = Transformer(Block(0.3), cancelling), images(8)
    tokens = []
    with model.norm.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0])):
        sampled(model, x, 300)
    truth = tokens[0].unflatten(0, (300, -1))
    network = simplify(trace(model, SHAPE))
    (stream,) = network.node("norm").inputs

    def errors(tuning):
        found = run_moments(network, {INPUT: Moments(x)}, tuning)[stream]
        means = ((found.mean - truth.mean(0)) / truth.std(0)).abs().mean()
        return means, (found.variance / truth.var(0)).log().abs().mean() / 2

    corrections = levelled(network, {INPUT: Moments(images(100, seed=1))}, None)
    (_, raw_stds), (means, stds) = errors(UNTUNED), errors(Tuning(corrections))
    assert means < 0.1  # the 300 and the 400 samples themselves leave 0.06
    assert stds < 0.25 < 1 < raw_stds


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": 5,
}
SMALL |= {"id2label": dict(enumerate(CLASSES)), "initializer_range": 0.1}
NOISE = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


@pytest.mark.parametrize(
    ("config", "options", "quiet"),
    [
        (transformers.ViTConfig(**SMALL, **NOISE, intermediate_size=64), ["--noise-from", "layers.1"], 1),
        (transformers.Dinov2Config(**SMALL, **NOISE, drop_path_rate=0.1), [], None),
    ],
    ids=["vit", "dinov2"],
)
def test_a_hugging_face_transformer_is_calibrated_in_one_command(ap2, config, options, quiet, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    model.save_pretrained(tmp_path / "theirs")
    given = ["--input-shape", "3,10,10", "--mean", 0.3, "--std", 0.2, "--effort", 0.02, *options]
    data = class_folders(tmp_path / "data", 120)
    result = ap2("export", tmp_path / "theirs", "--out", tmp_path / "ours", "--data", data, *given)
    assert result.exit_code == 0, result.output
    runtime = runtime_of(tmp_path / "ours" / "1")
    assert not runtime.manifest.capabilities.input_noise

    if quiet:
        for module in (model.vit.embeddings, *model.vit.layers[:quiet]):
            module.eval()
    x = runtime.manifest.preprocessing.normalise(bars(6, seed=9)[0][:, None].repeat(3, 1))
    with torch.no_grad():
        truth = model(torch.from_numpy(x).repeat(1000, 1, 1, 1)).logits.unflatten(0, (1000, -1))
    for method, tolerance in (("mc-1000", 0.06), ("ap2", 0.15)):
        found = runtime.run(x, method, calibration="variance")
        assert np.abs((found.logit_means - truth.mean(0).numpy()) / truth.std(0).numpy()).mean() < tolerance
        assert np.abs(np.log(found.logit_variances / truth.var(0).numpy()) / 2).mean() < tolerance
