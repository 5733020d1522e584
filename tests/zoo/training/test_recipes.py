"""The paper's way to train: analytic normalisation, the search for a learning rate, and its schedule."""

import math

import pytest
import torch

from ap2serve.errors import OptionError
from ap2zoo.architectures import Plan, build
from ap2zoo.data.sources import open_data
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import TorchSampler, run_plain
from ap2zoo.passes.normalisation import normalised, with_gains
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import loop
from ap2zoo.training.optimisers import schedule
from ap2zoo.training.preparation import prepare, untrained
from ap2zoo.training.recipe import Recipe
from ap2zoo.training.search import best_rate


def test_analytic_normalisation_gives_each_unit_its_bias_and_gain():
    """Up to the second weighted layer, the units that it sums over really are independent."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(2, 1, 2, stride=2), nn.MaxPool2d((1, 2)), nn.Dropout(0.3)),
        *(nn.Flatten(), nn.Linear(8, 3, bias=False)),
    )
    network = with_gains(trace(model, (2, 8, 8)))
    first, last = (node.weights for node in network.nodes if node.weights)
    bias, gain = torch.tensor([1.0, -2, 0]), torch.tensor([0.5, 3, 1])
    network.weights.update({first["bias"]: torch.tensor([0.7]), first["gain"]: torch.tensor([2.0])})
    network.weights.update({last["bias"]: bias, last["gain"]: gain})
    logits = run_plain(normalised(network), {INPUT: torch.randn(40_000, 2, 8, 8)}, TorchSampler())
    logits = logits[network.output.name]
    torch.testing.assert_close((logits.mean(0) - bias) / gain, torch.zeros(3), atol=0.02, rtol=0)
    torch.testing.assert_close(logits.std(0), gain, atol=0, rtol=0.02)


def test_analytic_initialisation_keeps_a_deep_network_from_collapsing():
    def spread(normalisation):
        torch.manual_seed(0)
        recipe = Recipe(arch="convpool-cnn-c", width=0.2, dropout_mode="none", normalisation=normalisation)
        network = untrained(recipe, (3, 16, 16), 10)
        assert not anatomy.noise_sources(network)
        last = [node.name for node in network.nodes if node.op == "conv2d"][-1]
        return run_plain(network, {INPUT: torch.randn(64, 3, 16, 16)})[last].std(0).mean()

    assert spread("none") < 0.01
    assert 0.25 < spread("analytic-init") < 4


@pytest.mark.parametrize("mode", ["none", "standard", "analytic"])
def test_training_through_the_normalisation_learns_and_leaves_ordinary_layers(bars_data, tmp_path, mode):
    choices = {"width": 0.5, "normalisation": "analytic", "optimiser": "sgd", "batch_size": 16}
    recipe = Recipe.chosen("convnet", 1, dropout_mode=mode, epochs=3, **choices)
    prepared, history = prepare(open_data(bars_data), recipe), []
    network = loop.train(prepared, recipe, SOFTMAX, tmp_path, report=history.append)
    assert {role for node in network.nodes for role in node.weights} == {"weight", "bias"}
    inputs = torch.from_numpy(prepared.preprocessing.normalise(prepared.validation.values))
    predicted = run_plain(network, {INPUT: inputs})[network.output.name].argmax(1).numpy()
    assert (predicted == prepared.validation.labels).mean() > 0.9
    assert history[-1].training_loss < history[0].training_loss


def test_all_cnn_has_the_published_size_and_width_scales_it():
    def parameters(width):
        model = build("all-cnn", Plan((3, 32, 32), 10, 0.2, width, batch_norm=False))
        return sum(weight.numel() for weight in model.parameters())

    assert parameters(1) == 1_369_738
    assert parameters(0.5) == pytest.approx(parameters(1) / 4, rel=0.01)


def test_a_pretrained_backbone_refuses_options_that_would_rebuild_it(bars_data):
    with pytest.raises(OptionError, match="takes no --width"):
        prepare(open_data(bars_data), Recipe(arch="timm/resnet18", width=2))


def test_the_rate_of_sgd_is_a_tenth_after_600_of_1200_epochs():
    recipe = Recipe(optimiser="sgd", epochs=1200)
    assert schedule(recipe, 6, steps_per_epoch=7) == 1
    assert schedule(recipe, 600 * 7, steps_per_epoch=7) == pytest.approx(0.1)


@pytest.mark.parametrize("start", [1e-4, 0.02, 0.05, 3.0])
def test_the_search_finds_the_best_rate_from_either_side_and_from_divergence(start):
    def loss(rate):
        return math.nan if rate > 0.5 else math.log(rate / 0.03) ** 2

    assert best_rate(loss, start) == pytest.approx(0.03, rel=0.01)


def test_a_search_that_only_diverges_says_so():
    with pytest.raises(ModelError, match="every rate"):
        best_rate(lambda rate: math.nan, 1.0)
