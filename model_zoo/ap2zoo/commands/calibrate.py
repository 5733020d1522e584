"""`ap2 calibrate`."""

from importlib.resources import files
from pathlib import Path

import click

from ap2serve.bundle.files import DEFAULT_MODEL, resolve
from ap2serve.errors import OptionError
from ap2serve.tasks import open_bundle
from ap2zoo.commands.common import DATA_HELP, calibration_options, refuse_other_options, zoo_command
from ap2zoo.commands.reading import data_options
from ap2zoo.data.options import DataOptions
from ap2zoo.publish.task import Settings
from ap2zoo.tasks import TASKS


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
@click.option(
    "--keep-match",
    is_flag=True,
    help="Keep the bundle's match to sampling, and refit all else. Several times faster.",
)
@data_options
@calibration_options
@zoo_command
def calibrate(
    model: str,
    data: str,
    reading: DataOptions,
    out: Path | None,
    keep_match: bool,
    effort: float,
    exact: bool,
    seed: int,
) -> None:
    """Refit a bundle's calibration on your own data, into a new version. The old one stays as it is."""
    bundle = open_bundle(resolve(model))
    out = out or _default_out(bundle.path)
    task = TASKS[bundle.manifest.task]
    refuse_other_options(task, "calibrate")
    if keep_match and exact:
        raise OptionError("--exact changes the match to sampling, which --keep-match keeps. Leave one out.")
    click.echo(task.recalibrate(bundle, data, reading, out, Settings(exact, effort, seed, keep_match)))


def _default_out(version: Path) -> Path:
    path = version.resolve()
    if path.is_relative_to(Path(str(files("ap2models"))).resolve()):
        return Path("bundles") / path.parent.name
    if not path.name.isdigit():
        raise OptionError(f"{version} is not in a folder of versions. Name one with --out.")
    return path.parent
