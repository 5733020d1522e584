"""Makes a zoo model's next version, with this release's fits and the match to sampling that it has.

It calibrates on the images that `ap2 train` kept back, and measures on the test split.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.files import resolve
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import divide
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Images
from ap2zoo.data.items import unseen
from ap2zoo.data.sources import open_data
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.publishing import publish, reopened
from ap2zoo.tasks.classification import CLASSIFICATION
from ap2zoo.training.recipe import Recipe


def kept_back(images: Images, recipe: Recipe) -> NDArray[np.bool_]:
    """Which images the zoo's models were not trained on. Their training rounded each class's count."""
    labels, random = np.array(images.labels), np.random.default_rng(recipe.seed)
    kept = np.zeros(len(labels), bool)
    for name in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == name))
        kept[members[: round(recipe.validation_share * len(members))]] = True
    return kept


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("data")
@zoo_command
def main(model: Path, data: str) -> None:
    bundle, images = open_bundle(resolve(model)), open_data(data)
    manifest = bundle.manifest
    recipe = Recipe.model_validate(manifest.provenance["recipe"])
    kept = kept_back(images.main, recipe)
    if (~kept).sum() != manifest.provenance["training_images"] or images.test is None:
        raise click.ClickException(f"{data} is not the data set that {manifest.name} was trained on.")
    training, validation, test = (
        part.load(manifest.preprocessing, manifest.classes)
        for part in (
            images.main.take(np.flatnonzero(~kept)),
            images.main.take(np.flatnonzero(kept)),
            images.test,
        )
    )
    trained_on = fingerprints(training.values)
    parts, test = divide(unseen(validation, trained_on), recipe.seed), unseen(test, trained_on)
    classifier = replace(reopened(bundle, CLASSIFICATION, keep_match=True), training=training)
    click.echo(publish(classifier, model, parts, CalibrationOptions(seed=recipe.seed, keep_match=True), test))


if __name__ == "__main__":
    main()
