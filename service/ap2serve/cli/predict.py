"""`ap2 predict`."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import click

from ap2serve.backend.devices import choose_device
from ap2serve.bulk.inputs import input_files, listed_paths
from ap2serve.bundle.files import resolve
from ap2serve.cli.columns import Row, csv_lines, table_lines
from ap2serve.cli.request_options import request_options
from ap2serve.errors import Ap2Error, DataError, OptionError
from ap2serve.flags import device_option, format_option, model_option
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, EXTENSIONS, align_pillow_limit
from ap2serve.inference.files import read_batches
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options, parse_options
from ap2serve.inference.task import TASKS
from ap2serve.tables.predict import predict_table
from ap2serve.tasks import open_bundle
from ap2serve.tasks.replies import reply_fields
from ap2serve.text import counted, printable
from ap2serve.writers import csv_text, json_text, table_text


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(readable=False))
@click.option("--files-from", metavar="LIST", help="A file with one path a line, or - for standard input.")
@click.option("--out", metavar="NAME", help="Write to NAME.parquet, .csv or .jsonl, resumably (bulk extra).")
@click.option(
    "--ray", metavar="ADDRESS", help="With --out: run on this Ray cluster, such as auto (ray extra)."
)
@model_option
@request_options
@format_option("table", "json", "csv", help="Default: table, or csv for a regression.")
@click.option("--encoding", metavar="NAME", help="Of a table or a list, such as cp1251 or utf-16.")
@device_option
@click.option(
    "--threads", type=click.IntRange(min=1), help="Default: the CPU quota. With --ray: for each actor."
)
@click.option(
    "--max-megapixels", type=click.FloatRange(0, 1e6, min_open=True), default=DEFAULT_MAX_MEGAPIXELS
)
def predict(
    paths: tuple[str, ...],
    files_from: str | None,
    out: str | None,
    ray: str | None,
    model: str,
    form: str | None,
    encoding: str | None,
    device: str,
    threads: int | None,
    max_megapixels: float,
    **given: Any,
) -> None:
    """Score image files and folders, or a regression's CSV file, with no server.

    An unreadable file is reported and the run goes on; the exit status is then 1. With --out it becomes a row
    with its error, and the same command resumes a run that was stopped.
    """
    if not paths and not files_from:
        raise click.UsageError("Name some files or folders, or a list of them with --files-from.")
    if ray and not out:
        raise OptionError("--ray needs --out, in a place that every node can write to.")
    if out and form:
        raise OptionError("--format is for standard output. The name of --out gives its format.")
    options = parse_options(given.items())
    bundle = open_bundle(resolve(model, options.version))
    task = TASKS[bundle.manifest.task](bundle.manifest)
    task.check_options(options)
    if task.reads == "row":
        if files_from or ray:
            raise OptionError("--files-from and --ray are for images. Name one CSV file of rows.")
        if any(Path(path).suffix.lower() in EXTENSIONS or Path(path).is_dir() for path in paths):
            task.check_reads("image")
        predict_table(
            Model(bundle, choose_device(device, threads)), options.seeded(), paths, form, out, encoding
        )
        return
    if options.embedding and not out and form in (None, "table"):
        raise OptionError("A table has no room for --embedding. Add --out, or --format json or csv.")
    align_pillow_limit(max_megapixels)
    files = _at_least_one(paths, files_from, encoding, remote=bool(out))
    if out:
        from ap2serve.cli.archive import score_archive  # needs the bulk extra

        score_archive(
            files,
            out,
            bundle,
            options,
            ray=ray,
            device=device,
            threads=threads,
            max_megapixels=max_megapixels,
        )
    else:
        loaded = Model(bundle, choose_device(device, threads))
        _print(list(files), loaded, options.seeded(), form or "table", max_megapixels)


def _print(files: list[str], model: Model, options: Options, form: str, max_megapixels: float) -> None:
    errors: list[Row] = []
    timings_ms: Counter[str] = Counter()

    def unreadable(name: str, error: Ap2Error) -> None:
        click.echo(printable(str(error)), err=True)
        errors.append({"name": name, "error": str(error), "code": error.code})

    def predictions() -> Iterator[Row]:
        for batch in read_batches(files, model.manifest.preprocessing, max_megapixels, unreadable):
            answers = model.answer(batch.pixels, options).reviewed(batch.review_reasons)
            timings_ms.update(answers.timings_ms)
            yield from reply_fields(model, batch.names, answers, options)["predictions"]
            sys.stdout.flush()

    def tail() -> Row:
        rounded = {method: round(ms, 3) for method, ms in timings_ms.items()}
        return {"options": options.used(), "timings_ms": rounded, "errors": errors}

    if form == "json":
        head = {"model": model.name, "version": str(model.version), "classes": model.task.output_names}
        sys.stdout.writelines(json_text(head, "predictions", predictions(), tail))
    elif form == "csv":
        sys.stdout.writelines(csv_text(csv_lines(model.task, options, chain(predictions(), errors))))
    else:
        sys.stdout.writelines(table_text(table_lines(model.task, options, predictions())))
    if errors:
        is_table = len(files) == 1 and files[0].lower().endswith(".csv")
        advice = " To score the rows of a table, name a regression with --model." if is_table else ""
        raise DataError(f"{len(errors)} of {counted(len(files), 'file')} could not be read.{advice}")


def _at_least_one(
    paths: tuple[str, ...], listing: str | None, encoding: str | None, *, remote: bool
) -> Iterator[str]:
    files = input_files(paths, listed_paths(listing, encoding) if listing else (), remote=remote)
    if (first := next(files, None)) is None:
        raise DataError(f"There are no images in {', '.join(filter(None, (*paths, listing)))}.")
    yield first
    yield from files
