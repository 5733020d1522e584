"""Table 1 and Figure 1: a LeNet-5 without dropout, under Gaussian noise in its pixels."""

from dataclasses import asdict

import click
import numpy as np
import torch
from matplotlib.figure import Figure

from ap2zoo.commands.common import zoo_command
from ap2zoo.evaluation.layers import diagnose
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_moments, run_plain
from ap2zoo.lowering.graphs import noisy_input
from ap2zoo.moments.softmax import log_softmax
from ap2zoo.passes.simplify import simplify
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training.recipe import Recipe
from benchmarks.papers.layer_tables import print_layers
from benchmarks.papers.runs import Run, save_figure

_FIGURE_VARIANCE = 0.1
_PLAIN = {"arch": "lenet5", "images": 1, "dropout_mode": "none", "epochs": 8}
TRAINING = {
    "sgd": Recipe.chosen(**_PLAIN, optimiser="sgd", batch_size=32, normalisation="analytic-init"),
    "adamw": Recipe.chosen(**_PLAIN),
}


@click.command()
@click.option("--data", default="mnist")
@click.option("--training", type=click.Choice(list(TRAINING)), default="sgd")
@click.option("--images", default=200)
@click.option("--samples", default=1000)
@zoo_command
def main(data, training, images, samples):
    run = Run(f"lenet5-{training}", data, TRAINING[training])
    print(f"Validation accuracy {run.history[-1]['validation_accuracy']:.2%}\n")
    clean, served = run.inputs(run.test, images), simplify(run.network)
    for variance in (0.0001, 0.01):
        noisy = noisy_input(clean, torch.tensor(variance), run.preprocessing)
        torch.manual_seed(0)
        printed, ours = (
            diagnose(run.network, noisy, samples, SOFTMAX, paper=True),
            diagnose(served, noisy, samples, SOFTMAX),
        )
        print_layers(f"Table 1, variance {variance}", {"printed": asdict(printed), "ours": asdict(ours)})
    _draw(served, noisy_input(clean[:1], torch.tensor(_FIGURE_VARIANCE), run.preprocessing))


@torch.no_grad()
def _draw(network, image):
    """The first test image of the random order, and the first unit of each layer."""
    draws = image.mean + torch.randn(5000, *image.mean.shape[1:]) * image.variance.sqrt()
    sampled, ap1 = run_plain(network, {INPUT: draws}), run_plain(network, {INPUT: image.mean})
    ap2, output = run_moments(network, {INPUT: image}), network.output.name
    layers = [node for node in network.nodes if node.weights]
    figure = Figure((13, 2.4), layout="constrained")
    *panels, last = figure.subplots(1, len(layers) + 1)
    for axes, node in zip(panels, layers, strict=True):
        unit = (0, *(size // 2 for size in node.shape[1:]))
        values = sampled[node.name][(slice(None), *unit)].numpy()
        mean, variance = (float(moment[0][unit]) for moment in ap2[node.name][:2])
        grid = mean + np.linspace(-4, 4, 200) * variance**0.5
        density = np.exp(-((grid - mean) ** 2) / (2 * variance)) / (2 * np.pi * variance) ** 0.5
        axes.hist(values, 40, density=True, color="0.75", label="samples")
        axes.plot(grid, density, color="C0", label="AP2")
        axes.axvline(float(ap1[node.name][0][unit]), color="C3", label="AP1")
        axes.set(title=f"a unit of {node.op}", yticks=[])
    panels[0].legend(fontsize="small")
    bars = sampled[output].softmax(1).mean(0), log_softmax(ap2[output])[0].exp(), ap1[output][0].softmax(0)
    for offset, probabilities, colour in zip((-0.28, 0, 0.28), bars, ("0.75", "C0", "C3"), strict=True):
        last.bar(np.arange(len(probabilities)) + offset, probabilities, 0.28, color=colour, log=True)
    last.set(title="class probabilities", xticks=range(len(bars[0])))
    save_figure(figure, "input-noise")


if __name__ == "__main__":
    main()
