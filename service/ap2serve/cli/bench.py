"""`ap2 bench`."""

import json
from dataclasses import asdict, astuple

import click
from tabulate import tabulate

from ap2serve.backend.devices import choose_device, import_onnxruntime
from ap2serve.bundle.files import resolve
from ap2serve.flags import device_option, format_option, model_option
from ap2serve.inference.bench import measure, processor_name
from ap2serve.inference.options import parse_options
from ap2serve.inference.runtime import Runtime
from ap2serve.tasks import open_bundle


@click.command()
@model_option
@click.option("--methods", default="ap2,mc-100", help="Comma-separated. ap1 is always timed.")
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(1, 4096),
    multiple=True,
    default=(1, 32),
    help="Images in a batch. Repeat it for several sizes.",
)
@click.option("--rounds", type=click.IntRange(min=1), default=7, help="Turns that each method takes.")
@device_option
@click.option("--threads", type=click.IntRange(min=1), help="Default: every core this process may use.")
@format_option("table", "json", default="table")
def bench(
    model: str,
    methods: str,
    batches: tuple[int, ...],
    rounds: int,
    device: str,
    threads: int | None,
    form: str,
) -> None:
    """Measure each method's cost on this hardware, from the input tensor to all of its numbers."""
    chosen = [parse_options([("method", method)]).method for method in methods.replace(",", " ").split()]
    runtime = Runtime(open_bundle(resolve(model)), choose_device(device, threads))
    costs = [cost for batch in batches for cost in measure(runtime, chosen, batch, rounds)]
    setting = {
        "model": runtime.manifest.name,
        "device": runtime.device.name,
        "processor": processor_name(),
        "threads": runtime.device.threads,
        "kernels": runtime.kernels,
        "onnxruntime": import_onnxruntime().__version__,
        "rounds": rounds,
    }
    if form == "json":
        click.echo(json.dumps({**setting, "results": [asdict(cost) for cost in costs]}, indent=2))
        return
    click.echo(", ".join(f"{name}: {value}" for name, value in setting.items()) + "\n")
    headings = ("method", "batch", "median ms", "images/s", "x ap1")
    click.echo(tabulate(map(astuple, costs), headings, "plain", floatfmt=("", "", ".3f", ".1f", ".2f")))
