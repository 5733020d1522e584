"""What the zoo's commands share."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
import torch
from click.core import ParameterSource

from ap2serve.backend.devices import choose_device, parse_device
from ap2serve.bundle.manifest import Precision
from ap2serve.errors import DeviceError, OptionError
from ap2serve.flags import seed_option
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, align_pillow_limit
from ap2zoo.tables.regression import ONLY_OPTIONS
from ap2zoo.terminal import printing

Command = Callable[..., None]

DATA_HELP = "A folder, archive, Parquet, file of labels or store, or fashion-mnist, mnist or cifar10."

out_option = click.option(
    "--out", required=True, type=click.Path(path_type=Path), help="The model's folder; gets a new version."
)


def zoo_command(command: Command) -> Command:
    """Adds `--threads`, and shows progress on standard error."""

    @click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: all that may be used]")
    @functools.wraps(command)
    def run(threads: int | None, **options: Any) -> None:
        torch.set_num_threads(choose_device("cpu", threads).threads)
        align_pillow_limit(DEFAULT_MAX_MEGAPIXELS)
        with printing(err=True):
            command(**options)

    return run


def _not_nan(context: click.Context, option: click.Parameter, value: float) -> float:
    if math.isnan(value):  # it passes every range
        raise click.BadParameter("it must be a number.")
    return value


def calibration_options(command: Command) -> Command:
    effort = click.option(
        "--effort",
        type=click.FloatRange(0, 100, min_open=True),
        callback=_not_nan,
        default=1.0,
        help="Scales calibration's work.",
    )
    exact = click.option(
        "--exact", is_flag=True, help="Keep full variance convolutions: slower, and a little closer."
    )
    precision = click.option(
        "--precision",
        type=click.Choice(get_args(Precision), case_sensitive=False),
        help="Of the layers before the first noise: int8 is faster on a CPU, and float16 on a GPU.  "
        "[default: float32; ap2 calibrate keeps the model's]",
    )
    return precision(effort(exact(seed_option(command))))


def torch_device(requested: str) -> str:
    """cpu or cuda. The GPU that was asked for becomes torch's current one, which is what "cuda" means."""
    name, index = parse_device(requested)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise DeviceError(
            "torch finds no CUDA device. Install its CUDA build and a driver, or use --device cpu."
        )
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"There is no cuda:{index}. The last GPU that torch finds is cuda:{count - 1}.")
    torch.cuda.set_device(index)
    return "cuda"


def given_flags() -> dict[str, str]:
    """The options that the user set on the running command: name -> flag."""
    context = click.get_current_context()
    return {
        option.name: option.opts[0]
        for option in context.command.params
        if option.name and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT
    }


def refuse_classifier_options(command: str) -> None:
    allowed = {"model", "data", "out", "threads", *ONLY_OPTIONS[command]}
    if refused := [flag for name, flag in given_flags().items() if name not in allowed]:
        raise OptionError(f"{refused[0]} is for classifiers, and this is a regression. Leave it out.")
