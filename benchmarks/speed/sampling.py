"""The cost of MC-100, ours and baal's in PyTorch, against ap2."""

import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import torch

from ap2serve.backend.devices import choose_device
from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.runtime import Runtime
from benchmarks.speed.bundles import open_bundle, untrained_module
from benchmarks.speed.report import print_hardware, print_header, print_row

ARCHITECTURES = {"built-in": "convnet", "all-cnn": "all-cnn"}


@contextmanager
def baal(python, architecture, inputs, threads):
    """The settings that it found fastest, and a job that runs it once in its own process."""
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save(
            (untrained_module(architecture, inputs.shape[1:], 10), torch.from_numpy(inputs)), file.name
        )
        command = [python, Path(__file__).parent / "peers/baal_worker.py", file.name, str(threads)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

            def job():
                print(file=worker.stdin, flush=True)
                if not worker.stdout.readline():
                    raise click.ClickException("The baal worker stopped.")

            yield worker.stdout.readline().strip(), job


@click.command()
@click.option("--peers", default=".venv-peers", help="The peers' environment.")
@click.option("--threads", default=1)
@click.option("--rounds", default=7)
@click.option(
    "--case", "cases", type=(click.Choice(ARCHITECTURES), int), multiple=True, help="Model and batch."
)
def main(peers, threads, rounds, cases):
    print_hardware()
    print_header(
        *("model", "batch", "ap2 ms", "mc-100 ms", "baal ms"),
        *("mc-100 / ap1", "mc-100 / ap2", "baal / ap2", "baal's best settings"),
    )
    for name, batch in cases or [("built-in", 1), ("built-in", 32), ("all-cnn", 1)]:
        runtime = Runtime(open_bundle(name), choose_device("cpu", threads))
        inputs = runtime.task.made_up_inputs(batch)
        jobs = {method: partial(runtime.run, inputs, method) for method in ("ap1", "ap2", "mc-100")}
        with baal(f"{peers}/bin/python", ARCHITECTURES[name], inputs, threads) as (settings, job):
            ap1, ap2, ours, theirs = interleaved_medians({**jobs, "baal": job}, rounds).values()
        times = (
            f"{seconds * 1000:.2f}" if seconds < 0.02 else f"{seconds * 1000:.0f}"
            for seconds in (ap2, ours, theirs)
        )
        print_row(name, batch, *times, *map(round, (ours / ap1, ours / ap2, theirs / ap2)), settings)


if __name__ == "__main__":
    main()
