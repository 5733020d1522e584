"""`ap2 calibrate`."""

import logging
from importlib.resources import files
from pathlib import Path

import click

from ap2serve.errors import OptionError
from ap2serve.format.bundle import DEFAULT_MODEL, resolve
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import divide
from ap2zoo.commands.common import DATA_HELP, calibration_options, zoo_command
from ap2zoo.data.sources import open_data
from ap2zoo.ir.storage import read_network
from ap2zoo.publish.publishing import Model, Settings, publish
from ap2zoo.regression.commands import calibrate_table

log = logging.getLogger(__name__)


@click.command()
@click.option("--model", default=DEFAULT_MODEL, help="A bundle's folder, or a built-in name.")
@click.option(
    "--data",
    required=True,
    help=f"Images that were not trained on. {DATA_HELP} For a regression, a CSV table.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The folder that gets the new version.  [default: the model's own; bundles/NAME for a built-in one]",
)
@calibration_options
@zoo_command
def calibrate(model: str, data: str, out: Path | None, effort: float, exact: bool, seed: int) -> None:
    """Refit a bundle's calibration on your own data, into a new version. The old one stays as it is."""
    bundle = open_bundle(resolve(model))
    out = out or _default_out(bundle.path)
    if bundle.manifest.task == "regression":
        click.echo(calibrate_table(bundle, data, out, seed))
        return
    manifest = bundle.manifest
    network = read_network(bundle)
    images = open_data(data).for_calibration().load(manifest.preprocessing, manifest.classes)
    if images.labels is None:
        log.warning("The images have no labels, so the new version has no temperatures or prediction sets.")
    parts = divide(images, manifest.classes, seed)
    refitted = Model(
        network,
        manifest.preprocessing,
        manifest.classes,
        manifest.capabilities.input_noise,
        bundle.samples(),
        {**manifest.provenance, "recalibrated_from": f"{manifest.name}/{manifest.version}"},
    )
    click.echo(publish(refitted, out, parts, Settings(exact, effort, seed)))


def _default_out(version: Path) -> Path:
    path = version.resolve()
    if path.is_relative_to(Path(str(files("ap2models"))).resolve()):
        return Path("bundles") / path.parent.name
    if not path.name.isdigit():
        raise OptionError(f"{version} is not in a folder of versions. Name one with --out.")
    return path.parent
