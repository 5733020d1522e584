"""`ap2 evaluate`."""

import logging
from pathlib import Path
from typing import Any

import click
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import resolve
from ap2serve.bundle.staging import check_replaceable, replace_own
from ap2serve.errors import DataError, OptionError
from ap2serve.flags import device_option, format_option, model_option
from ap2serve.inference.options import parse_options
from ap2serve.inference.runtime import Runtime
from ap2serve.methods import Method
from ap2serve.promises.conformal import DEFAULT_COVERAGE
from ap2serve.tasks import open_bundle
from ap2zoo.commands.common import DATA_HELP, refuse_classifier_options, zoo_command
from ap2zoo.commands.reading import data_options
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import named, only_table, open_data
from ap2zoo.evaluation.comparison import Request, Variant
from ap2zoo.evaluation.evaluate import USUAL_VARIANTS
from ap2zoo.evaluation.evaluate import evaluate as report_on
from ap2zoo.publish.origins import read_trained_on
from ap2zoo.tables import regression
from ap2zoo.tasks.choice import TASKS

log = logging.getLogger(__name__)

_USUAL_METHODS = ",".join(map(str, USUAL_VARIANTS))
_SUFFIXES = {".html": "html", ".htm": "html", ".json": "json"}
_COUNT = click.IntRange(0)


@click.command()
@model_option
@click.option(
    "--data",
    required=True,
    multiple=True,
    help=f"{DATA_HELP} Repeatable. Its test split is used if it has one. For a regression, a CSV table.",
)
@click.option("--methods", default=_USUAL_METHODS, help="Each may name a calibration after a colon.")
@click.option(
    "--coverage", type=float, help=f"Of the prediction sets or intervals.  [default: {DEFAULT_COVERAGE}]"
)
@click.option("--limit", type=click.IntRange(1), help="Use only this many images, chosen at random.")
@click.option(
    "--reference-images", type=_COUNT, default=200, help="For the distance from sampling; 0 skips it."
)
@click.option("--reference-samples", type=click.IntRange(30), default=1000, help="Samples of each of those.")
@click.option(
    "--corrupted-images", type=_COUNT, default=300, help="For noise, blur and rotation; not in a table."
)
@format_option("table", "json", "html", help="[default: as --out is named, or table]")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="A file to write instead of printing."
)
@data_options
@device_option
@zoo_command
def evaluate(
    model: str,
    data: tuple[str, ...],
    reading: DataOptions,
    methods: str,
    coverage: float | None,
    form: str | None,
    out: Path | None,
    device: str,
    **sizes: Any,
) -> None:
    """Show what can be accepted and where the mistakes are, then put the methods side by side."""
    form = form or _SUFFIXES.get(out.suffix.lower() if out else "", "table")
    variants = None if methods == _USUAL_METHODS else _variants(methods)
    coverage = parse_options([("coverage", coverage)]).coverage
    if out and not out.parent.is_dir():
        raise OptionError(f"The report cannot be written: there is no folder {out.parent}.")
    if out:
        check_replaceable(out)
    runtime: Runtime = Runtime(open_bundle(resolve(model)), choose_device(device, torch.get_num_threads()))
    request = Request(variants, coverage, form, **sizes)
    if task := TASKS.get(runtime.manifest.task):
        opened = open_data(data, reading, multilabel=task.several_labels)
        _emit(report_on(runtime, opened, named(data), read_trained_on(runtime.bundle), request), out)
    else:
        refuse_classifier_options("evaluate")
        _emit(regression.evaluate(runtime, only_table(data), reading, request), out)


def _variants(text: str) -> list[Variant]:
    names = [name for name in text.split(",") if name.strip()] or [Method.AP2]
    chosen = (
        parse_options(zip(("method", "calibration"), name.split(":", 1), strict=False)) for name in names
    )
    return list(dict.fromkeys(Variant(options.method, options.calibration) for options in chosen))


def _emit(text: str, out: Path | None) -> None:
    if out is None:
        click.echo(text)
        return
    try:
        replace_own(out, f"{text}\n".encode(errors="backslashreplace"))
    except (OSError, DataError) as error:
        click.echo(text)  # a long run is not lost
        cause = f"{out} cannot be written: {error.strerror}." if isinstance(error, OSError) else error
        raise OptionError(f"{cause} The result was printed instead.") from error
    log.info("Wrote %s", out)
