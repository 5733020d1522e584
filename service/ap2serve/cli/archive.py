"""`ap2 predict --out`."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import PurePosixPath

import click
from tqdm import tqdm

from ap2serve.backend.devices import choose_device
from ap2serve.bulk.backlog import Backlog
from ap2serve.bulk.export import Export
from ap2serve.bulk.output import UNREADABLE, Output, open_output
from ap2serve.bulk.rows import Scorer
from ap2serve.bulk.storage import Location
from ap2serve.bundle.files import Bundle
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.cli import FULL_DISK
from ap2serve.cli.columns import csv_lines
from ap2serve.errors import DataError, OptionError
from ap2serve.inference.options import Options
from ap2serve.inference.task import TASKS
from ap2serve.text import printable
from ap2serve.writers import csv_text

_KINDS = (".parquet", ".csv", ".jsonl", ".ndjson")
_ERRORS_SHOWN = 5


def score_archive(
    files: Iterable[str],
    out: str,
    bundle: Bundle[ImageManifest],
    options: Options,
    *,
    ray: str | None,
    device: str,
    threads: int | None,
    max_megapixels: float,
) -> None:
    kind = PurePosixPath(out).suffix.lower()
    if kind not in _KINDS:
        raise OptionError(f"The name of {out} gives no format. End it in .parquet, .csv or .jsonl.")
    began = time.monotonic()
    with storage_errors(), ExitStack() as stack:
        backlog = stack.enter_context(closing(Backlog(files)))
        named = len(backlog)
        # Whatever may refuse comes before the output is made.
        if ray:
            from ap2serve.bulk.cluster import Cluster, connected

            stack.enter_context(connected(ray))
            scored = Cluster(bundle, device, threads, max_megapixels).scored
        else:
            scored = Scorer(bundle, choose_device(device, threads), max_megapixels).scored
        output = stack.enter_context(open_output(out, bundle.manifest, options))
        export = Export(Location(out), output, partial(_text, output, kind, bundle.manifest))
        if kind != ".parquet":
            export.check_replaceable()
        backlog.resume(output)
        earlier = named - len(backlog)
        every_s = 0.2 if sys.stderr.isatty() else 30  # a log needs few lines
        with tqdm(total=named, initial=earlier, unit=" images", mininterval=every_s, maxinterval=60) as bar:
            output.extend(scored(backlog, named - earlier, output.job.parsed_options), bar.update)
        if kind != ".parquet":
            export.write()
        counts = output.counts()
        _summarise(output, out, bundle.manifest, counts, earlier, time.monotonic() - began)
    if counts["unreadable"] == counts["images"]:
        raise DataError("No file could be read.")


@contextmanager
def storage_errors() -> Iterator[None]:
    """A full disk passes, since `ap2` has words of its own for it."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK:
            raise
        raise DataError(
            f"A file system failed: {str(error).rstrip('.')}. Mend that, and run this again."
        ) from error


def _text(output: Output, kind: str, manifest: ImageManifest) -> Iterator[bytes]:
    rows = (row for batch in output.batches() for row in batch.to_pylist())
    if kind == ".csv":
        task = TASKS[manifest.task](manifest)
        return map(str.encode, csv_text(csv_lines(task, output.job.parsed_options, rows)))
    return (f"{json.dumps(row)}\n".encode() for row in rows)


def _summarise(
    output: Output, out: str, manifest: ImageManifest, counts: Counter[str], earlier: int, seconds: float
) -> None:
    errors = (error for rows in output.batches(["error"], UNREADABLE) for error in rows["error"].to_pylist())
    for error in islice(errors, _ERRORS_SHOWN):
        click.echo(printable(error), err=True)
    before = f", {earlier:,} of them from an earlier run" if earlier else ""
    images = "1 image" if counts["images"] == 1 else f"{counts['images']:,} images"
    click.echo(f"{printable(out)} has {images}{before}. This run took {seconds:,.0f} s.")
    options = output.job.parsed_options
    lines = {"accepted": "accepted", "review": "to review"} if options.decides else {}
    if manifest.capabilities.novelty:
        lines["unfamiliar"] = "unfamiliar"
    if counts["flagged"]:
        lines["flagged"] = "to check, for the cause in review_reason"
    for key, words in (lines | {"unreadable": "unreadable"}).items():
        click.echo(f"{counts[key]:>12,} {words}")
    if not manifest.capabilities.novelty:
        click.echo("The model cannot tell which images are unfamiliar until it is calibrated.")
    if not options.decides and options.method in manifest.calibration.decisions:
        click.echo("With --max-error and a new --out, each image is also accepted or left to review.")
