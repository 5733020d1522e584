"""What the zoo's commands share."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import click
import torch

from ap2serve.devices import choose_device
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, align_pillow_limit

Command = Callable[..., None]

DATA_HELP = "Class folders, a CSV of paths and labels, an IDX folder, or fashion-mnist, mnist or cifar10."


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # File and class names must not reach the terminal as control codes.
        text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in record.getMessage())
        click.echo(f"Warning: {text}" if record.levelno >= logging.WARNING else text, err=True)


def zoo_command(command: Command) -> Command:
    """Adds `--threads`, and shows progress on standard error."""

    @click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: all that may be used]")
    @functools.wraps(command)
    def run(threads: int | None, **options: Any) -> None:
        torch.set_num_threads(choose_device("cpu", threads).threads)
        align_pillow_limit(DEFAULT_MAX_MEGAPIXELS)
        log, terminal = logging.getLogger("ap2zoo"), _Terminal()
        log.setLevel(logging.INFO)
        log.addHandler(terminal)
        try:
            command(**options)
        finally:
            log.removeHandler(terminal)

    return run


def calibration_options(command: Command) -> Command:
    effort = click.option(
        "--effort",
        type=click.FloatRange(0, 100, min_open=True),
        default=1.0,
        help="Scales calibration's work.",
    )
    exact = click.option(
        "--exact", is_flag=True, help="Keep full variance convolutions: slower, and a little closer."
    )
    seed = click.option(
        "--seed", type=click.IntRange(0, 2**53 - 1), default=0, help="Makes the run repeatable."
    )
    return effort(exact(seed(command)))
