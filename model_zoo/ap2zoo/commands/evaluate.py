"""`ap2 evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.cli.device_option import device_option
from ap2serve.errors import DataError, OptionError
from ap2serve.format.bundle import DEFAULT_MODEL, resolve
from ap2serve.inference.options import DEFAULT_COVERAGE, parse_options
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle
from ap2zoo.commands.common import DATA_HELP, zoo_command
from ap2zoo.data.images import Pixels
from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.comparison import Comparison, Variant, add_corruptions, add_distances, compare
from ap2zoo.evaluation.report import html_report
from ap2zoo.evaluation.tables import tables
from ap2zoo.regression.commands import evaluate_table

_USUAL_METHODS = "ap1:none,ap1,ap2:none,ap2,mc-100"
_USUAL_REGRESSION_METHODS = "ap1,ap2,mc-100"
_SUFFIXES = {".html": "html", ".htm": "html", ".json": "json"}
_COUNT = click.IntRange(0)


@click.command()
@click.option("--model", default=DEFAULT_MODEL, help="A bundle's folder, or a built-in name.")
@click.option(
    "--data",
    required=True,
    help=f"{DATA_HELP} Its test split is used if it has one. For a regression, a CSV table.",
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
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "html"], case_sensitive=False),
    help="[default: as --out is named, or table]",
)
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="A file to write instead of printing."
)
@device_option
@zoo_command
def evaluate(model: str, data: str, form: str | None, out: Path | None, **options: Any) -> None:
    """Put the methods side by side on labelled data: quality, distance from sampling and cost."""
    form = form or _SUFFIXES.get(out.suffix.lower() if out else "", "table")
    variants = _variants(options["methods"])
    coverage = parse_options([("coverage", options["coverage"])]).coverage
    if out and not out.parent.is_dir():
        raise OptionError(f"The report cannot be written: there is no folder {out.parent}.")
    bundle, device = open_bundle(resolve(model)), choose_device(options["device"], torch.get_num_threads())
    if bundle.manifest.task == "regression":
        if options["methods"] == _USUAL_METHODS:
            variants = _variants(_USUAL_REGRESSION_METHODS)
        _emit(evaluate_table(Runtime(bundle, device), data, variants, coverage, form), out)
        return
    runtime = Runtime(bundle, device)
    if not runtime.manifest.capabilities.dropout and options["methods"] == _USUAL_METHODS:
        variants = [variant for variant in variants if variant.method == "ap1"]
    images = _labelled_images(data, runtime, options["limit"])
    comparison = compare(runtime, images, variants, coverage)
    if options["reference_images"] and runtime.manifest.capabilities.dropout:
        sampled = images.take(slice(options["reference_images"]))
        add_distances(comparison, runtime, sampled, options["reference_samples"])
    if options["corrupted_images"] and form != "table":
        add_corruptions(comparison, runtime, images.take(slice(options["corrupted_images"])), variants)
    name = f"{runtime.manifest.name}/{runtime.manifest.version}"
    shown = tables(comparison, coverage or DEFAULT_COVERAGE, options["reference_samples"])
    if form == "json":
        text = _json(name, comparison, coverage or DEFAULT_COVERAGE)
    else:
        text = (
            html_report(f"{name} on {data}", comparison, shown)
            if form == "html"
            else "\n\n".join(map(str, shown))
        )
    _emit(text, out)


def _variants(text: str) -> list[Variant]:
    names = [name for name in text.split(",") if name.strip()] or ["ap2"]
    chosen = (
        parse_options(zip(("method", "calibration"), name.split(":", 1), strict=False)) for name in names
    )
    return list(dict.fromkeys(Variant(options.method, options.calibration) for options in chosen))


def _labelled_images(source: str, runtime: Runtime, limit: int | None) -> Pixels:
    """In random order, so that the first few are a fair sample."""
    images = open_data(source).for_evaluation()
    if images.labels is None:
        raise DataError(f"The images in {source} have no labels. Put each class's in a folder of its name.")
    chosen = images.take(np.random.default_rng(0).permutation(len(images))[:limit])
    return chosen.load(runtime.manifest.preprocessing, runtime.manifest.classes)


def _json(model: str, comparison: Comparison, coverage: float) -> str:
    distances = {
        name: {key: asdict(distance) for key, distance in found.items()}
        for name, found in comparison.distances.items()
    }
    fields = {
        "model": model,
        "images": len(comparison.labels),
        "coverage": coverage,
        "methods": comparison.quality,
        "distance_from_sampling": distances,
        "corruptions": comparison.corruptions,
    }
    return json.dumps(fields, indent=2)


def _emit(text: str, out: Path | None) -> None:
    if out is None:
        click.echo(text)
        return
    try:
        out.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        click.echo(text)  # a long run is not lost
        raise OptionError(
            f"{out} cannot be written: {error.strerror}. The result was printed instead."
        ) from error
