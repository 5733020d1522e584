"""Tests the paper's claim that calibrated AP2 has the best NLL, on networks that overfit.

Each seed draws its own images, and trains LeNet-5 on a few of them for long, once in each mode of dropout.
"""

from functools import partial

import click
import numpy as np
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import divide
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation import metrics
from ap2zoo.evaluation.scoring import score
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.classifier import Classifier
from ap2zoo.publish.publishing import publish
from ap2zoo.tasks.classification import CLASSIFICATION, SOFTMAX
from ap2zoo.training import loop
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import Recipe
from benchmarks.speed.report import print_header, print_row
from benchmarks.training.results import RESULTS, over_seeds, saved

VALIDATION_IMAGES, TEST_IMAGES, EFFORT = 1000, 3000, 0.1
BASELINE = "ap1 with a temperature"
VARIANTS = {
    "ap1": ("ap1", "none"),
    "ap2, uncalibrated": ("ap2", "none"),
    "ap2, variances calibrated": ("ap2", "variance"),
    "mc-100": ("mc-100", "none"),
    BASELINE: ("ap1", "full"),
    "ap2 with a temperature": ("ap2", "full"),
    "mc-100 with a temperature": ("mc-100", "full"),
}


def run(data, images, recipe, folder):
    random = np.random.default_rng(recipe.seed)
    training, validation, _ = np.split(
        random.permutation(len(data.main)), [images, images + VALIDATION_IMAGES]
    )
    prepared = prepare(DataSet(data.main.take(training), data.classes, data.main.take(validation)), recipe)
    parts = divide(prepared.validation, recipe.seed)
    # The last epoch is kept, as in the paper, so the reports on the way need only a few images.
    network = loop.train(prepared._replace(validation=parts.fitting.take(slice(50))), recipe, SOFTMAX, folder)
    task = Classifier(
        simplify(network), CLASSIFICATION, prepared.preprocessing, data.classes, input_noise=False
    )
    bundle = publish(task, folder, parts, CalibrationOptions(effort=EFFORT, seed=recipe.seed))
    runtime = Runtime(open_bundle(bundle), choose_device("cpu", torch.get_num_threads()))
    test = data.test.take(random.permutation(len(data.test))[:TEST_IMAGES])
    test = test.load(prepared.preprocessing, data.classes)

    def quality(pixels, method, calibration):
        return metrics.Judged(
            score(runtime, pixels, method, calibration=calibration).probabilities, pixels.labels
        ).quality()

    found = {name: quality(test, *variant) for name, variant in VARIANTS.items()}
    return found | {"training": quality(prepared.training, "ap1", "none")}


@click.command(help=__doc__)
@click.option("--data", default="fashion-mnist")
@click.option("--images", default=500)
@click.option("--epochs", default=200)
@click.option("--seeds", default=3)
@zoo_command
def main(data, images, epochs, seeds):
    opened, runs = open_data(data), {"standard": [], "analytic": []}
    for seed in range(1, seeds + 1):
        for mode, found in runs.items():
            recipe = Recipe(arch="lenet5", dropout_mode=mode, epochs=epochs, batch_size=100, seed=seed)
            folder = RESULTS / f"overfitting-{images}-{epochs}" / f"{mode}-{seed}"
            found.append(saved(folder / "quality.pickle", partial(run, opened, images, recipe, folder)))
    for mode, found in runs.items():
        accuracy = over_seeds([one["training"]["accuracy"] for one in found], ".1%")
        print(f"\nTrained with {mode} dropout, to an accuracy of {accuracy} on the training images.")
        print_header("method", "accuracy", "NLL", f"NLL less that of {BASELINE}")
        for name in VARIANTS:
            print_row(
                name,
                over_seeds([one[name]["accuracy"] for one in found], ".1%"),
                over_seeds([one[name]["nll"] for one in found]),
                over_seeds([one[name]["nll"] - one[BASELINE]["nll"] for one in found], "+.3f"),
            )


if __name__ == "__main__":
    main()
