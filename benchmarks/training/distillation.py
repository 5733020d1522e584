"""Puts a ResNet-18 that learned from `--unlabelled` photos beside an ensemble of four that had only the labels.

FOLDER holds the flowers. Each seed draws 300 labelled and 1,300 unlabelled ones, and the other 800 test. Every
network runs at 128 pixels, by the defaults of `ap2 train`, and answers with one plain pass and a temperature.
"""

import time
from pathlib import Path

import click
import numpy as np
import torch

from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation import metrics
from ap2zoo.frontends.huggingface import DEFAULT_BACKBONE
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.passes.simplify import simplify
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import backbones, loop
from ap2zoo.training.distillation import with_teacher
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import Recipe
from benchmarks.training.methods import MAX_ERROR, MEMBERS, without_dropout
from benchmarks.training.results import RESULTS

LABELLED, UNLABELLED = 300, 1300
NETWORK = {"arch": "timm/resnet18.a1_in1k", "size": 128}


def trained(prepared, data, images, keep_best, **choices):
    tuned = backbones.tuned_layers(prepared.network, Recipe.chosen(images=images, **NETWORK), data.main)
    recipe = Recipe.chosen(images=images, tuned=tuned, **NETWORK, **choices)
    if choices.get("dropout_mode") == "none":
        prepared = prepared._replace(network=without_dropout(prepared.network))
    return simplify(loop.train(prepared, recipe, SOFTMAX, RESULTS / "distillation", keep_best=keep_best))


@torch.no_grad()
def report(name, networks, prepared, test):
    def logits(data):
        inputs = [torch.from_numpy(batch) for batch in data.inputs(prepared.preprocessing)]
        found = [torch.cat([run_plain(n, {INPUT: x})[n.output.name] for x in inputs]) for n in networks]
        return torch.stack(found, 2)

    validation = prepared.validation
    temperature = fit_temperature([(logits(validation), torch.from_numpy(validation.labels))], SOFTMAX)
    probabilities = (logits(test) / temperature).softmax(1).mean(2).numpy()
    risks, quality = (
        metrics.Judged(probabilities, test.labels).risks(),
        metrics.Judged(probabilities, test.labels).quality(),
    )
    accepted = (np.flatnonzero(risks <= MAX_ERROR).max(initial=-1) + 1) / len(risks)
    print(
        f"{name}: {quality['accuracy']:.1%} right, NLL {quality['nll']:.3f}, {accepted:.0%} accepted",
        flush=True,
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default=3)
@zoo_command
def main(folder, seeds):
    flowers = open_data(folder)
    for seed in range(seeds):
        rows = np.random.default_rng(seed).permutation(len(flowers.main))
        labelled, unlabelled, test = map(flowers.main.take, np.split(rows, [LABELLED, LABELLED + UNLABELLED]))
        data, start = DataSet(labelled, flowers.classes, test=test), time.process_time()
        prepared = prepare(data, Recipe.chosen(images=LABELLED, validation_share=0.5, seed=seed, **NETWORK))
        teacher = Recipe.chosen(DEFAULT_BACKBONE, 0, tune="head", seed=seed)
        prepared = with_teacher(prepared, data, unlabelled, teacher, SOFTMAX)
        student = trained(prepared, data, LABELLED + UNLABELLED, False, seed=seed)
        seconds, pixels = time.process_time() - start, test.load(prepared.preprocessing, data.classes)
        report(f"seed {seed}, the student, in {seconds:.0f} s of processor time", [student], prepared, pixels)
        prepared = prepare(data, Recipe.chosen(images=LABELLED, seed=seed, **NETWORK))
        members = [
            trained(prepared, data, LABELLED, True, seed=MEMBERS * seed + member, dropout_mode="none")
            for member in range(MEMBERS)
        ]
        report(f"seed {seed}, the ensemble", members, prepared, pixels)


if __name__ == "__main__":
    main()
