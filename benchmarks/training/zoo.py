"""Trains the zoo's cifar10 further with channel dropout, and judges it on its validation images alone."""

from dataclasses import replace

import click

from ap2serve.bundle.files import resolve
from ap2serve.tasks import open_bundle
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.sources import open_data
from ap2zoo.data.splits import split_by_class
from ap2zoo.evaluation import intervals
from ap2zoo.ir.storage import read_network
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training import loop
from ap2zoo.training.learner import Learner
from ap2zoo.training.preparation import Prepared
from ap2zoo.training.recipe import Recipe
from benchmarks.training.results import RESULTS


def with_channel_dropout(network, rate):
    def changed(node):
        return replace(node, attributes={"rate": rate, "mask_shape": [node.shape[0], 1, 1]})

    return replace(
        network, nodes=tuple(changed(node) if node.op == "dropout" else node for node in network.nodes)
    )


@click.command(help=__doc__)
@click.option("--data", required=True, help="The copy of CIFAR-10 that the model was trained on.")
@click.option("--channel-dropout", default=0.02)
@click.option("--epochs", default=10)
@click.option("--learning-rate", default=0.001)
@zoo_command
def main(data, **choices):
    bundle, images = open_bundle(resolve("cifar10")), open_data(data).main
    manifest, shipped = bundle.manifest, read_network(bundle)
    changes = {"dropout_mode": "standard", "warm_start_epochs": 0, **choices}
    recipe = Recipe.model_validate(manifest.provenance["recipe"] | changes)
    split = split_by_class(images.labels, recipe.validation_share, recipe.seed)
    parts = [images.take(rows).load(manifest.preprocessing, manifest.classes) for rows in split]
    prepared = Prepared(with_channel_dropout(shipped, recipe.channel_dropout), manifest.preprocessing, *parts)
    trained = loop.train(prepared, recipe, SOFTMAX, RESULTS / "zoo")
    for name, network in (("as shipped", shipped), ("trained further", trained)):
        found = Learner(prepared._replace(network=network), recipe, SOFTMAX, "cpu", False).validate(False)
        accuracy = intervals.shown(intervals.wilson(found.accuracy, len(prepared.validation)))
        print(
            f"{name}: ap1's accuracy is {accuracy}, and its NLL with a temperature {found.calibrated_loss:.3f}"
        )


if __name__ == "__main__":
    main()
