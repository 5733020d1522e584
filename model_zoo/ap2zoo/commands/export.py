"""`ap2 export`."""

import ast
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from ap2serve.bundle.preprocessing import Interpolation
from ap2zoo import api
from ap2zoo.commands.common import DATA_HELP, calibration_options, out_option, zoo_command
from ap2zoo.commands.reading import data_options, pixel_options
from ap2zoo.data.options import DataOptions
from ap2zoo.frontends.class_names import read_classes
from ap2zoo.frontends.inputs import size_of
from ap2zoo.frontends.loading import open_source
from ap2zoo.frontends.source import LoadOptions
from ap2zoo.passes.noise import NoiseChoice
from ap2zoo.tasks.choice import TaskName


def _numbers(kind: type[float]) -> Callable[[str], list[float]]:
    def numbers(text: str) -> list[float]:
        try:
            return [kind(part) for part in text.strip("()[]").replace("x", ",").split(",")]
        except ValueError:
            raise click.BadParameter(
                f"{text!r} is not {'whole ' * (kind is int)}numbers with commas between."
            ) from None

    return numbers


def _arguments(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.")
        try:
            arguments[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            arguments[name] = text
    return arguments


@click.command()
@click.argument("source")
@click.option(
    "--arg",
    "arguments",
    multiple=True,
    callback=_arguments,
    help="NAME=VALUE for making the model; repeatable.",
)
@click.option(
    "--weights",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A state dict or checkpoint, from torch.save or as safetensors.",
)
@out_option
@click.option("--input-shape", type=_numbers(int), help="Channels, height and width: 3,224,224.")
@click.option(
    "--classes", help="In the logits' order: cat,dog, or a file: a name a line, numbered or not, or JSON."
)
@click.option(
    "--task",
    type=click.Choice(get_args(TaskName), case_sensitive=False),
    help="One class for each image, or any number.  [default: multilabel if several outputs end in a sigmoid]",
)
@click.option("--mean", type=_numbers(float), help="Of each channel, for pixels from 0 to 1.")
@click.option("--std", type=_numbers(float), help="Likewise.")
@click.option(
    "--resize",
    type=_numbers(int),
    help="The shorter side, or height and width, before the centre is cropped.  [default: stretch to fit]",
)
@click.option("--interpolation", type=click.Choice(get_args(Interpolation)), help="[default: bilinear]")
@click.option("--channel-order", type=click.Choice(["rgb", "bgr"]), help="[default: rgb]")
@click.option(
    "--background",
    type=lambda text: [] if text.lower() == "none" else _numbers(int)(text),
    metavar="COLOUR",
    help="What shows through transparency; none drops alpha.  [default: none for timm and hf, else 0,0,0]",
)
@pixel_options
@click.option("--calibration-data", "--data", help=f"Images that were not trained on. {DATA_HELP}")
@data_options
@click.option(
    "--noise",
    type=click.Choice(get_args(NoiseChoice), case_sensitive=False),
    default="auto",
    help="The model's own dropout; a posterior over its last layer, fitted on the calibration data; or dropout "
    "in its head alone. auto takes the first if there is any, and otherwise the second.",
)
@click.option(
    "--noise-from",
    metavar="LAYER",
    help="Keep only the noise from this layer on, so that earlier layers need no rule.",
)
@click.option(
    "--input-noise/--no-input-noise",
    default=None,
    help="Offer input_variance; given, it admits a model with no dropout or data.  "
    "[default: where possible, if the model has dropout and is no transformer]",
)
@click.option(
    "--paper", is_flag=True, help="Give the layers the paper's printed approximations, for comparison."
)
@calibration_options
@zoo_command
def export(
    source: str,
    arguments: dict[str, Any],
    weights: Path | None,
    classes: str | None,
    reading: DataOptions,
    **options: Any,
) -> None:
    """Turn a trained classifier into a bundle. SOURCE is one of:

    \b
      timm/NAME, hf/OWNER/NAME  bring their own preprocessing and class names
      FOLDER                    as transformers saved it; likewise
      FILE.onnx                 needs --mean, --std, and --classes unless it has names
      file.py:name              an nn.Module, its class, or a function that makes
      package.module:name       it; these need --input-shape too

    An option overrides what the source brings.
    """
    names = None if classes is None else read_classes(classes, reading.encoding)
    opened = open_source(source, LoadOptions(arguments, weights, size_of(options["input_shape"])))
    if weights and names:  # those weights may have been trained for other classes than the source's
        opened = replace(opened, classes=None)
    given = {name: value for name, value in options.items() if value is not None}
    click.echo(api.export(opened, classes=names, data_options=reading, **given))
