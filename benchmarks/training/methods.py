"""Puts ways of getting uncertainty from a fine-tuned backbone side by side, each with a temperature.

All runs share their photos, epochs and rate. A seed changes the new classifier, the order and the masks. The
ensemble of seed s holds the networks without dropout of the seeds s to s + 3.
"""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import click
import numpy as np
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.inference.bench import measure
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.accuracy import accuracy_estimate
from ap2zoo.calibration.parts import divide
from ap2zoo.calibration.temperature import fit_temperature
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.damage import CORRUPTIONS
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.images import Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.data.splits import split_by_class
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.scoring import score
from ap2zoo.ir import anatomy
from ap2zoo.ir.network import INPUT
from ap2zoo.ir.run import run_plain
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.publishing import publish
from ap2zoo.tasks.classification import CLASSIFICATION, SOFTMAX
from ap2zoo.training import backbones, loop
from ap2zoo.training.freezing import fast_layout
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import FINE_TUNING, Recipe
from benchmarks.speed.report import print_hardware, print_header, print_row
from benchmarks.training.results import RESULTS, over_seeds, saved

PHOTOS_A_CLASS, TEST_IMAGES, DAMAGED_A_KIND, MEMBERS, MAX_ERROR = 200, 1000, 100, 4, 0.02
RECIPE = {"arch": "timm/resnet18.a1_in1k", "flip": True, "warm_start_epochs": 5, "epochs": 1}
# The frozen layers run only once for photos that are not mirrored, which pays for more epochs.
LAST_STAGE = RECIPE | {"tune": "last-stage", "flip": False, "warm_start_epochs": 10, "epochs": 2}
EFFORT = 0.5
ENSEMBLE = f"ensemble of {MEMBERS}"


# The estimate of accuracy takes long to fit, and changes no probability.
UNMONITORED = CLASSIFICATION._replace(
    promises=[p for p in CLASSIFICATION.promises if p is not accuracy_estimate]
)


def first_photos(data):
    """The first of each class, with one split for all runs."""
    labels = np.array(data.main.labels)
    photos = data.main.take(
        np.concatenate([np.flatnonzero(labels == c)[:PHOTOS_A_CLASS] for c in data.classes])
    )
    training, validation = split_by_class(photos.labels, FINE_TUNING["validation_share"], 0)
    test = data.test.take(np.random.default_rng(0).permutation(len(data.test))[:TEST_IMAGES])
    return DataSet(photos.take(training), data.classes, photos.take(validation), test)


def without_dropout(network):
    source = {node.name: node.inputs[0] for node in anatomy.noise_sources(network)}
    kept = (node for node in network.nodes if node.name not in source)
    nodes = (replace(node, inputs=tuple(source.get(name, name) for name in node.inputs)) for node in kept)
    return replace(network, nodes=tuple(nodes))


class Run:
    """One network. Its checkpoint, bundle and answers are all kept in its folder."""

    def __init__(self, data, folder, dropout, effort=EFFORT, **choices):
        self.data, self.dropout, self.effort, self.choices = data, dropout, effort, choices
        self.folder = folder / f"{'dropout' if dropout else 'plain'}-{choices['seed']}"

    def recipe(self, tuned=None):
        return Recipe.chosen(
            images=len(self.data.main) + len(self.data.validation), tuned=tuned, **self.choices
        )

    @cached_property
    def prepared(self):
        return prepare(self.data, self.recipe())

    @cached_property
    def parts(self):
        return divide(self.prepared.validation)

    @cached_property
    def network(self):
        prepared = self.prepared._replace(validation=self.parts.fitting)
        recipe = self.recipe(backbones.tuned_layers(prepared.network, self.recipe(), self.data.main))
        if not self.dropout:
            prepared = prepared._replace(network=without_dropout(prepared.network))
            recipe = recipe.model_copy(update={"dropout_mode": "none"})
        return simplify(loop.train(prepared, recipe, SOFTMAX, self.folder, keep_best=True))

    @cached_property
    def bundle(self):
        if not (self.folder / "1").exists():
            task = Classifier(
                self.network, UNMONITORED, self.prepared.preprocessing, self.data.classes, input_noise=False
            )
            publish(
                task,
                self.folder,
                self.parts,
                CalibrationOptions(effort=self.effort, seed=self.choices["seed"]),
            )
        return open_bundle(resolve(self.folder))

    @cached_property
    def images(self):
        """The test images, and then damaged copies of the first of them."""
        test = self.data.test.load(self.prepared.preprocessing, self.data.classes)
        kinds = zip(
            CORRUPTIONS.values(),
            test.values.reshape(-1, DAMAGED_A_KIND, *test.values.shape[1:]),
            strict=False,
        )
        damaged = np.concatenate([damage(pixels, levels[1]) for (_, levels, damage), pixels in kinds])
        return Pixels(np.concatenate([test.values, damaged]), np.r_[test.labels, test.labels[: len(damaged)]])

    def served(self, method):
        def answers():
            runtime = Runtime(self.bundle, choose_device("cpu", torch.get_num_threads()))
            return score(runtime, self.images, method, seed=1).probabilities, self.images.labels

        return saved(self.folder / f"{method}.pickle", answers)

    def as_member(self):
        """Logits and labels, of the fitting images and of those that are judged."""

        def logits(data):
            network = self.network
            batches = (fast_layout(torch.from_numpy(x)) for x in data.inputs(self.prepared.preprocessing))
            with torch.no_grad():
                found = [run_plain(network, {INPUT: x})[network.output.name] for x in batches]
            return torch.cat(found), torch.from_numpy(data.labels)

        return saved(self.folder / "member.pickle", lambda: (logits(self.parts.fitting), logits(self.images)))


def ensemble(members):
    """Its answers, and its cost in plain passes."""
    fitting, judged = zip(*(member.as_member() for member in members), strict=True)
    temperature = fit_temperature([(torch.stack([part[0] for part in fitting], 2), fitting[0][1])], SOFTMAX)
    probabilities = torch.stack([(part[0] / temperature).softmax(1) for part in judged]).mean(0)
    return (probabilities.numpy(), judged[0][1].numpy()), len(members)


def rows_of(run, seed):
    """By method: its answers, and its cost in plain passes."""
    plain, dropped = run(False, seed=seed), run(True, seed=seed)

    def served(one, method):
        def cost():
            return measure(Runtime(one.bundle, choose_device("cpu", 1)), [method], 1, 3)[-1].times_ap1

        return one.served(method), saved(one.folder / f"{method}-times-ap1.pickle", cost)

    return {
        "no dropout": ensemble([plain]),
        ENSEMBLE: ensemble([run(False, seed=seed + member) for member in range(MEMBERS)]),
        "last-layer posterior": served(plain, "ap2"),
        **{f"dropout, {method}": served(dropped, method) for method in ("ap1", "ap2", "mc-100")},
    }


def figures(answers, cost):
    (clean, damaged), (labels, damaged_labels) = (np.split(part, [TEST_IMAGES]) for part in answers)
    judged = metrics.Judged(clean, labels)
    safe = np.flatnonzero(judged.risks() <= MAX_ERROR)
    return {
        "accuracy": judged.right.mean(),
        "nll": judged.log_losses.mean(),
        "accepted": (safe.max(initial=-1) + 1) / len(labels),
        "damaged": metrics.Judged(damaged, damaged_labels).quality()["ece"],
        "cost": cost,
        "losses": judged.log_losses,
    }


def print_table(seeds):
    found = {name: [figures(*rows[name]) for rows in seeds] for name in seeds[0]}
    baseline = np.mean([one["losses"] for one in found[ENSEMBLE]], 0)
    print_hardware()
    print_header(
        *("method", "accuracy", "NLL", "NLL against the ensemble's", f"accepted at {MAX_ERROR:.0%} errors"),
        *("ECE, damaged", "plain passes"),
    )
    for name, runs in found.items():
        accuracy, nll, accepted, damaged = (
            over_seeds([one[key] for one in runs], form)
            for key, form in (("accuracy", ".1%"), ("nll", ".3f"), ("accepted", ".0%"), ("damaged", ".3f"))
        )
        # This interval is over the test images, each compared with itself.
        change = (np.mean([one["losses"] for one in runs], 0) - baseline) / baseline.mean()
        against = "" if name == ENSEMBLE else over_seeds(change, "+.1%")
        print_row(
            name, accuracy, nll, against, accepted, damaged, f"{np.median([one['cost'] for one in runs]):.2f}"
        )


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, path_type=Path), help="CIFAR-10.")
@click.option("--size", default=96)
@click.option("--seeds", default=3)
@click.option("--last-stage", is_flag=True, help="Train only that, as `ap2 train` does on large photos.")
@click.option(
    "--only", multiple=True, help="Do just this run, such as plain-2 or dropout-1, beside other processes."
)
@zoo_command
def main(data, size, seeds, last_stage, only):
    name, recipe = ("last-stage", LAST_STAGE) if last_stage else ("methods", RECIPE)
    run = partial(Run, first_photos(open_data(data)), RESULTS / f"{name}-{size}", size=size, **recipe)
    for kind, seed in (name.split("-") for name in only):
        one = run(kind == "dropout", seed=int(seed))
        if one.dropout:
            for method in ("ap1", "ap2", "mc-100"):
                one.served(method)
        else:
            one.as_member()
            if int(seed) <= seeds:
                one.served("ap2")
    if not only:
        print_table([rows_of(run, seed) for seed in range(1, seeds + 1)])


if __name__ == "__main__":
    main()
