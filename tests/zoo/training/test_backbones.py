"""Where a backbone's dropout goes, what trains, and the defaults that follow from the backbone."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ap2serve.errors import OptionError
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.anatomy import described_noise
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import TorchSampler, run_moments, run_plain
from ap2zoo.moments.base import Moments
from ap2zoo.moments.maxima import leaky_relu
from ap2zoo.moments.pooling import avg_pool2d
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import backbones, loop
from ap2zoo.training.learner import _analytic_tuning
from ap2zoo.training.preparation import Prepared, prepare, untrained
from ap2zoo.training.recipe import Recipe, TunedLayers


def saved(folder, model, side):
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder)
    return f"hf/{folder}"


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    return saved(tmp_path_factory.mktemp("resnet"), transformers.ResNetModel(config), 192)


def changed_by_training(recipe, folder):
    network, preprocessing = backbones.pretrained(recipe, 2)
    random = np.random.default_rng(0)
    data = Pixels(
        random.integers(256, size=(8, *preprocessing.input_shape), dtype=np.uint8), np.arange(8) % 2
    )
    after = loop.train(Prepared(network, preprocessing, data, data), recipe, SOFTMAX, folder).weights
    return network, {key for key in after if not torch.equal(after[key], network.weights[key])}


@pytest.mark.parametrize(
    ("choices", "noise"),
    [
        ({}, ["channel dropout at rate 0.1"] * 2),
        ({"channel_dropout": 0, "normalisation": "batch"}, ["dropout at rate 0.2"]),
    ],
)
def test_a_resnet_s_last_stage_is_tuned(resnet, tmp_path, choices, noise):
    network, changed = changed_by_training(Recipe.chosen(resnet, 8, size=32, epochs=1, **choices), tmp_path)
    assert list(described_noise(network).values()) == [*noise, "dropout at rate 0.2"]
    assert all("stages.1" in key or "classifier" in key for key in changed)
    assert sum("convolution" in key for key in changed) == 3
    assert any("running_mean" in key for key in changed) == bool(choices)


def test_every_layer_can_be_tuned_with_dropout_in_the_last_stage_alone(resnet, tmp_path):
    recipe = Recipe.chosen(resnet, 8, size=32, epochs=1, tune="all", dropout_in="last-stage")
    network, changed = changed_by_training(recipe, tmp_path)
    usual, _ = backbones.pretrained(Recipe.chosen(resnet, 8, size=32), 2)
    assert described_noise(network) == described_noise(usual)
    assert changed >= {key for key in network.weights if "convolution" in key}


def test_a_transformer_s_last_blocks_are_tuned_with_analytic_dropout(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28}
    arch = saved(tmp_path / "theirs", transformers.Dinov2Model(transformers.Dinov2Config(**sizes)), 28)
    network, changed = changed_by_training(Recipe.chosen(arch, 8, epochs=1), tmp_path)
    assert len(described_noise(network)) == 2 * 2 + 1
    for block, tuned in enumerate([False, True, True]):
        matrices = [key for key, w in network.weights.items() if f"layer.{block}." in key and w.ndim == 2]
        assert [key in changed for key in matrices] == [tuned] * 6


def test_small_photos_are_not_enlarged_all_the_way(resnet, tmp_path):
    def photos(side):
        Image.new("RGB", (side, 30)).save(tmp_path / f"{side}.png")
        return Images([tmp_path / "missing.png", tmp_path / f"{side}.png"], None)

    sides = [
        backbones.pretrained(Recipe.chosen(resnet, 2), 2, photos(side))[0].input_shape[1]
        for side in (32, 500)
    ]
    assert sides == [128, 192]


@pytest.mark.parametrize(
    ("side", "choices", "expected"),
    [
        (32, {}, ("all", "last-stage")),
        (500, {}, ("last-stage", "tuned")),
        (32, {"tune": "last-stage"}, ("last-stage", "tuned")),
        (32, {"tune": "all"}, ("all", "tuned")),
        (32, {"dropout_in": "tuned"}, ("last-stage", "tuned")),
    ],
)
def test_small_photos_tune_every_layer_unless_told_otherwise(resnet, side, choices, expected):
    first = Recipe.chosen(resnet, 2, size=32, **choices)
    network, _ = backbones.pretrained(first, 2)
    tuned = backbones.tuned_layers(network, first, Images([np.zeros((side, side, 3), np.uint8)], None))
    recipe = Recipe.chosen(resnet, 2, tuned, size=32, **choices)
    assert (recipe.tune, recipe.dropout_in) == expected
    assert described_noise(backbones.pretrained(recipe, 2)[0]) == described_noise(network)


def test_the_rate_follows_the_weights_and_given_epochs_are_all_that_run():
    def chosen(weight_size, **choices):
        return Recipe.chosen("timm/any", 2000, TunedLayers(False, weight_size), **choices)

    assert chosen(0.2).learning_rate == pytest.approx(10 * chosen(0.02).learning_rate)
    assert chosen(0.2, learning_rate=0.03).learning_rate == 0.03
    assert chosen(0.2).warm_start_epochs > chosen(0.2).epochs > 0
    assert chosen(0.2, epochs=7).all_epochs == 7


def test_the_zoo_s_networks_drop_channels_of_feature_maps_alone(bars_data):
    noise = described_noise(untrained(Recipe(arch="lenet5", channel_dropout=0.1), (1, 20, 20), 3))
    assert list(noise.values()) == ["channel dropout at rate 0.1"] * 2 + ["dropout at rate 0.2"] * 2
    with pytest.raises(OptionError, match="takes no --blocks"):
        prepare(open_data(bars_data), Recipe(blocks=2))


def test_analytic_channel_dropout_has_the_variance_of_samples_on_patchy_maps():
    """Trained kernels are smooth and rectified maps are not. Counting all the noise as shared doubles it."""
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 8, 3)
    conv.weight.data = torch.randn(8, 64, 1, 1).repeat(1, 1, 3, 3)
    network = trace(torch.nn.Sequential(torch.nn.Dropout2d(0.15), conv, torch.nn.Flatten()), (64, 3, 3))
    x = torch.randn(1, 64, 3, 3).relu()
    tuning = _analytic_tuning(network, list(network.nodes), Recipe(channel_dropout=0.15), "cpu")
    found = run_moments(network, {INPUT: Moments(x)}, tuning)[network.output.name].variance
    samples = run_plain(network, {INPUT: x.expand(4000, -1, -1, -1)}, TorchSampler())[network.output.name]
    assert 0.7 < float(found.mean() / samples.var(0).mean()) < 1.6


def test_units_that_are_nearly_always_off_do_not_drown_the_gradient():
    """Under channel dropout, pooling takes the root of variances that have been rounded to 0."""
    mean = torch.linspace(-8, 1, 400).reshape(1, 1, 20, 20).requires_grad_()
    rectified = leaky_relu(Moments(mean, torch.ones_like(mean), coherence=1.0))
    avg_pool2d(rectified, [20, 20], [20, 20]).variance.sum().backward()
    assert mean.grad[mean < -4].abs().max() < mean.grad[mean > -1].abs().max()
