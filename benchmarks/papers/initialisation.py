"""Figure B.1: how far ConvPool-CNN-C's activations spread over the data, after each initialisation."""

import click
import torch
from matplotlib.figure import Figure

from ap2zoo.commands.common import zoo_command
from ap2zoo.data.sources import open_data
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.training.preparation import prepare, untrained
from ap2zoo.training.recipe import Recipe
from benchmarks.papers.runs import save_figure, shuffled
from benchmarks.speed.report import print_header, print_row

_BATCH = 32
_LETTERS = {"conv2d": "C", "leaky_relu": "A", "max_pool2d": "M", "avg_pool2d": "P"}
NORMALISATIONS = {"uniform": "none", "Xavier": "none", "analytic": "analytic-init", "batch norm": "batch"}


@click.command()
@click.option("--data", default="cifar10")
@click.option("--images", default=512)
@zoo_command
def main(data, images):
    recipe = Recipe(arch="convpool-cnn-c", dropout_mode="none")
    network, preprocessing, training, _ = prepare(open_data(data), recipe)
    inputs = torch.from_numpy(preprocessing.normalise(training.values[shuffled(len(training))[:images]]))
    figure = Figure((8, 3.2), layout="constrained")
    axes = figure.subplots()
    print_header("initialisation", "least at a convolution", "most", "at the logits")
    for name, normalisation in NORMALISATIONS.items():
        torch.manual_seed(0)
        choice = recipe.model_copy(update={"normalisation": normalisation})
        network = untrained(choice, network.input_shape, network.output.shape[0])
        if name == "Xavier":
            for weight in network.weights.values():
                torch.nn.init.xavier_uniform_(weight) if weight.ndim > 1 else torch.nn.init.zeros_(weight)
        letters, spreads = zip(*_spreads(network, inputs), strict=True)
        convolutions = [spread for letter, spread in zip(letters, spreads, strict=True) if letter == "C"]
        print_row(name, *(f"{value:.2g}" for value in (min(convolutions), max(convolutions), spreads[-1])))
        axes.semilogy(spreads, marker=".", label=name)
    axes.set_xticks(range(len(letters)), letters)
    axes.set(xlabel="convolution, activation, max pooling, average pooling", ylabel="standard deviation")
    axes.legend()
    save_figure(figure, "initialisation")


@torch.no_grad()
def _spreads(network, inputs):
    """Each unit's standard deviation over the images, averaged over its layer. Batch norm counts with its layer."""
    shown = {}
    for node in network.nodes:
        if node.op == "batch_norm":
            shown[node.name] = shown.pop(node.inputs[0])
        elif node.op in _LETTERS:
            shown[node.name] = _LETTERS[node.op]
    first, second = dict.fromkeys(shown, 0), dict.fromkeys(shown, 0)
    for batch in inputs.split(_BATCH):
        values = run_plain(network, {INPUT: batch}, training=True)
        for name in shown:
            first[name] += values[name].double().sum(0) / len(inputs)
            second[name] += values[name].double().square().sum(0) / len(inputs)
    return [
        (letter, float((second[name] - first[name].square()).clamp_min(0).sqrt().mean()))
        for name, letter in shown.items()
    ]


if __name__ == "__main__":
    main()
