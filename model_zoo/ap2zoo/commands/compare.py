"""`ap2 compare`."""

import json

import click
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.errors import DataError, OptionError
from ap2serve.flags import device_option, format_option
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2serve.text import counted
from ap2zoo.commands.common import DATA_HELP, zoo_command
from ap2zoo.commands.reading import data_options
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.tables import Table
from ap2zoo.evaluation.versions import LEAST_ITEMS, Version, paired, verdict
from ap2zoo.publish.origins import read_out_of_fold, read_trained_on
from ap2zoo.tasks.choice import image_task

_MEASURES = {"accuracy": ("accuracy", ".1%"), "brier": ("Brier score, lower is better", ".3f")}
_VERDICTS = {
    "better": "The new version is clearly better.",
    "worse": "The new version is clearly worse.",
    "no clear difference": "Neither version is clearly better on these items.",
    "too few": f"There are too few to tell: it takes {LEAST_ITEMS}. Label more audits.",
}


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--data", required=True, multiple=True, help=f"Labelled images. {DATA_HELP} Repeatable.")
@format_option("table", "json", default="table")
@data_options
@device_option
@zoo_command
def compare(old: str, new: str, data: tuple[str, ...], reading: DataOptions, form: str, device: str) -> None:
    """Say whether the bundle NEW is better than OLD. The exit status is 1 if it is clearly worse."""
    bundles = [open_bundle(resolve(model), "image") for model in (old, new)]
    if len({bundle.manifest.task for bundle in bundles}) > 1:
        raise OptionError("One version is multi-label and the other is not, so they cannot be compared.")
    several_labels = image_task(bundles[0].manifest.task).several_labels
    images = open_data(data, reading, multilabel=several_labels).for_evaluation()
    if images.labels is None:
        raise DataError("The images have no labels, and only labels can say which version is better.")
    chosen = choose_device(device, torch.get_num_threads())
    versions = [Version(Runtime(b, chosen), read_trained_on(b), read_out_of_fold(b)) for b in bundles]
    if any(version.trained_on is None for version in versions):
        # It may have learned the other's training photos too, so they count for neither.
        versions = [version._replace(out_of_fold=None) for version in versions]
    before, after = versions
    items, found = paired(before, after, images)
    result = verdict(items, found)
    if form == "json":
        differences = {key: one._asdict() for key, one in found.items()}
        click.echo(json.dumps({"items": items, "verdict": result, **differences}, indent=2))
    else:
        rows = [["", "old", "new", "difference", "95% interval"]] if found else []
        for key, (was, now, low, high) in found.items():
            name, f = _MEASURES[key]
            rows.append([name, f"{was:{f}}", f"{now:{f}}", f"{now - was:+{f}}", f"{low:+{f}} to {high:+{f}}"])
        title = f"On {counted(items, 'item')} with answers that neither version was trained for"
        click.echo(str(Table(title, rows, _VERDICTS[result])))
    click.get_current_context().exit(int(result == "worse"))
