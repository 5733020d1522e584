"""`ap2 calibrate`."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from ap2serve.bundle.files import resolve
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.errors import OptionError
from ap2serve.flags import model_option
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import calibration_parts
from ap2zoo.commands.common import DATA_HELP, calibration_options, refuse_classifier_options, zoo_command
from ap2zoo.commands.reading import data_options
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import only_table, open_data
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.origins import read_trained_on
from ap2zoo.publish.publishing import publish, reopened
from ap2zoo.tables import regression
from ap2zoo.tasks.choice import TASKS


@click.command()
@model_option
@click.option(
    "--data",
    required=True,
    multiple=True,
    help=f"Images that were not trained on. {DATA_HELP} Repeatable. For a regression, a CSV table.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The folder that gets the new version.  [default: the model's own; bundles/NAME for a built-in one]",
)
@click.option(
    "--keep-match",
    is_flag=True,
    help="Keep the bundle's match to sampling, and refit all else. Several times faster.",
)
@data_options
@calibration_options
@zoo_command
def calibrate(
    model: str, data: tuple[str, ...], reading: DataOptions, out: Path | None, **options: Any
) -> None:
    """Refit a bundle's calibration on your own data, into a new version. The old one stays as it is."""
    bundle = open_bundle(resolve(model))
    out = out or _default_out(bundle.path)
    if not isinstance(manifest := bundle.manifest, ImageManifest):
        refuse_classifier_options("calibrate")
        click.echo(regression.recalibrate(bundle, only_table(data), reading, out, options["seed"]))
        return
    options["precision"] = options["precision"] or manifest.precision
    chosen = CalibrationOptions(**options)
    if chosen.keep_match and chosen.exact:
        raise OptionError("--exact changes the match to sampling, which --keep-match keeps. Leave one out.")
    classifier = reopened(bundle, TASKS[manifest.task], keep_match=chosen.keep_match)
    opened = open_data(data, reading, multilabel=classifier.task.several_labels)
    parts = calibration_parts(
        opened, manifest.preprocessing, manifest.classes, chosen.seed, read_trained_on(bundle)
    )
    click.echo(publish(classifier, out, parts, chosen))


def _default_out(version: Path) -> Path:
    path = version.resolve()
    if path.is_relative_to(Path(str(files("ap2models"))).resolve()):
        return Path("bundles") / path.parent.name
    if not path.name.isdigit():
        raise OptionError(f"{version} is not in a folder of versions. Name one with --out.")
    return path.parent
