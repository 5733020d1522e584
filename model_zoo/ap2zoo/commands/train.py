"""`ap2 train`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
import torch
from pydantic import ValidationError

from ap2serve.errors import DeviceError, OptionError
from ap2zoo.architectures import ARCHITECTURES
from ap2zoo.calibration.parts import divide
from ap2zoo.commands.common import DATA_HELP, Command, calibration_options, zoo_command
from ap2zoo.data.sources import open_data
from ap2zoo.exporting.publishing import Model, Settings, publish, sample_pictures
from ap2zoo.exporting.writing import check_writable
from ap2zoo.graph.anatomy import has_opaque_stem
from ap2zoo.graph.simplify import simplify
from ap2zoo.training import loop
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import FINE_TUNING, FINE_TUNING_EPOCHS, Recipe, Tune

log = logging.getLogger(__name__)


def _recipe_option(flag: str, text: str, **details: Any) -> Callable[[Command], Command]:
    name = flag.removeprefix("--").replace("-", "_")
    default = Recipe.model_fields[name].default
    for_timm = FINE_TUNING | {"epochs": "{} to {}".format(*FINE_TUNING_EPOCHS)}
    if name in for_timm:
        text += f"  [default: {default}; for timm, {for_timm[name]}]"
        return click.option(flag, help=text, **{"type": type(default), **details})
    return click.option(flag, default=default, help=text, **details)


@click.command()
@click.option("--data", required=True, help=DATA_HELP)
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), help="The model's folder; gets a new version."
)
@_recipe_option("--arch", f"{', '.join(ARCHITECTURES)}, or timm/NAME for a pretrained backbone.")
@_recipe_option(
    "--tune", "What is trained and gets dropout; the rest is frozen.", type=click.Choice(get_args(Tune))
)
@_recipe_option(
    "--size", "The input's side in pixels.  [default: the backbone's, that of IDX images, or 32]", type=int
)
@_recipe_option("--dropout", "Rate of the dropout after every block.")
@_recipe_option(
    "--dropout-mode", "Propagate the noise, or sample it.", type=click.Choice(["analytic", "standard"])
)
@_recipe_option("--epochs", "Passes over the data.")
@_recipe_option("--warm-start-epochs", "Further epochs of the cheaper standard dropout, run first.")
@_recipe_option("--batch-size", "Images in a step.")
@_recipe_option("--learning-rate", "AdamW's peak rate; it falls linearly to zero.")
@_recipe_option("--weight-decay", "AdamW's decay.")
@_recipe_option("--balance", "Weigh the classes equally, however many images each has.", is_flag=True)
@_recipe_option("--flip", "Mirror images at random.", is_flag=True)
@_recipe_option("--shift", "Move images at random by up to this many pixels.")
@_recipe_option("--validation-share", "Share of each class that is kept for validation and calibration.")
@click.option(
    "--samples", type=click.IntRange(0), default=0, help="Validation images to ship for the web page."
)
@click.option("--input-noise/--no-input-noise", default=True, help="Offer input_variance, where possible.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where to train.")
@calibration_options
@zoo_command
def train(
    data: str,
    out: Path,
    samples: int,
    input_noise: bool,
    device: str,
    effort: float,
    exact: bool,
    **choices: Any,
) -> None:
    """Train with analytic dropout, calibrate and export. After a kill, the same command resumes."""
    device, data_set = _torch_device(device), open_data(data)
    recipe = _recipe(choices, len(data_set.main))
    check_writable(out)
    network, preprocessing, training, validation = prepare(data_set, recipe)
    parts = divide(validation, data_set.classes, recipe.seed)
    test = data_set.test.load(preprocessing, data_set.classes) if data_set.test else None
    log.info("Training on %d images, with %d for validation, on %s", len(training), len(validation), device)
    network = loop.train(network, recipe, preprocessing, training, validation, out / ".checkpoints", device)
    model = Model(
        simplify(network),
        preprocessing,
        data_set.classes,
        input_noise and not has_opaque_stem(network),
        samples=sample_pictures(validation, samples),
        provenance={"recipe": recipe.model_dump(), "training_images": len(training)},
    )
    click.echo(publish(model, out, parts, Settings(exact, effort, recipe.seed), test))


def _recipe(choices: dict[str, Any], images: int) -> Recipe:
    try:
        return Recipe.chosen(images=images, **choices)
    except ValidationError as error:
        first = error.errors()[0]
        raise OptionError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}.") from error


def _torch_device(requested: str) -> str:
    if requested == "cuda" and not torch.cuda.is_available():
        raise DeviceError(
            "torch finds no CUDA device. Install its CUDA build and a driver, or use --device cpu."
        )
    return "cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu"
