"""Makes a zoo model's next version, with this release's fits and the match to sampling that it has.

It calibrates on the images that `ap2 train` kept back, divided as they were then, and measures on the test split.
"""

from pathlib import Path

import click

from ap2serve.format.bundle import resolve
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import divide
from ap2zoo.commands.common import zoo_command
from ap2zoo.data.sources import open_data
from ap2zoo.data.splits import split_by_class
from ap2zoo.publish.task import Settings
from ap2zoo.tasks.classification import Classification
from ap2zoo.training.recipe import Recipe


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("data")
@zoo_command
def main(model: Path, data: str) -> None:
    bundle, images = open_bundle(resolve(model)), open_data(data)
    manifest = bundle.manifest
    recipe = Recipe.model_validate(manifest.provenance["recipe"])
    training, kept_back = split_by_class(images.main.labels or [], recipe.validation_share, recipe.seed)
    if len(training) != manifest.provenance["training_images"] or images.test is None:
        raise click.ClickException(f"{data} is not the data set that {manifest.name} was trained on.")
    validation, test = (
        part.load(manifest.preprocessing, manifest.classes)
        for part in (images.main.take(kept_back), images.test)
    )
    parts = divide(validation, manifest.classes, recipe.seed)
    task = Classification.reopened(bundle, keep_match=True)
    click.echo(task.publish(model, parts, Settings(seed=recipe.seed, keep_match=True), test))


if __name__ == "__main__":
    main()
