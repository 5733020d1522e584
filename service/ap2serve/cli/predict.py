"""`ap2 predict`."""

from pathlib import Path
from typing import Any

import click

from ap2serve.backend.devices import choose_device
from ap2serve.cli.device_option import device_option
from ap2serve.cli.writers import WRITERS
from ap2serve.errors import DataError
from ap2serve.format.bundle import DEFAULT_MODEL, resolve
from ap2serve.images import DEFAULT_MAX_MEGAPIXELS
from ap2serve.images.folders import image_files
from ap2serve.images.formats import align_pillow_limit
from ap2serve.inference.files import read_batches
from ap2serve.inference.model import Model
from ap2serve.inference.options import parse_options
from ap2serve.tasks import open_bundle
from ap2serve.tasks.image_task import ImageTask
from ap2serve.tasks.replies import reply_fields
from ap2serve.text import encodable


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--model", default=DEFAULT_MODEL, help="A built-in model's name, or a bundle's path.")
@click.option("--version", metavar="N", help="Default: the highest.")
@click.option("--method", default="ap2", help="ap2, ap1, or mc-N such as mc-100.")
@click.option("--compare", metavar="METHODS", help="Further methods, comma-separated.")
@click.option("--calibration", default="full", help="full, variance or none.")
@click.option("--seed", metavar="N", help="Makes mc-N repeatable.")
@click.option("--input-variance", metavar="V", help="Variance of pixel noise, for pixels from 0 to 1.")
@click.option("--coverage", metavar="P", help="How often the set should hold the true class. Default: 0.95.")
@click.option("--coverage-per-class", is_flag=True, help="Keep the coverage for every true class.")
@click.option("--max-error", metavar="P", help="Accept or review each image, with at most this share wrong.")
@click.option("--top-k", metavar="K", help="Keep only the k likeliest classes in JSON and CSV.")
@click.option("--format", "output", type=click.Choice(list(WRITERS), case_sensitive=False), default="table")
@device_option
@click.option("--threads", type=click.IntRange(min=1), help="Default: the CPU quota.")
@click.option(
    "--max-megapixels", type=click.FloatRange(0, 1e6, min_open=True), default=DEFAULT_MAX_MEGAPIXELS
)
def predict(
    paths: tuple[Path, ...],
    model: str,
    output: str,
    device: str,
    threads: int | None,
    max_megapixels: float,
    **given: Any,
) -> None:
    """Score image files and folders, with no server.

    An unreadable file is reported and the run goes on; the exit status is then 1.
    """
    options = parse_options(given.items()).seeded()
    files = [file for path in paths for file in (image_files(path) if path.is_dir() else [path])]
    if not files:
        raise DataError(f"There are no images in {', '.join(map(str, paths))}.")
    loaded = Model(open_bundle(resolve(model, options.version)), choose_device(device, threads))
    task = loaded.task.expect(ImageTask)
    task.check_options(options)
    align_pillow_limit(max_megapixels)
    writer = WRITERS[output](loaded, options, [encodable(str(file)) for file in files])
    for batch in read_batches(files, task.manifest.preprocessing, max_megapixels, writer.report):
        writer.write(reply_fields(loaded, batch.names, loaded.answer(batch.pixels, options), options))
    writer.finish()
    if writer.errors:
        raise DataError(f"{len(writer.errors)} of {len(files)} files could not be read.")
