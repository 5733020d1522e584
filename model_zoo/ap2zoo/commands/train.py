"""`ap2 train`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np
from pydantic import ValidationError

from ap2serve.backend.device_option import device_option
from ap2serve.bundle.manifest import Precision
from ap2serve.errors import DataError, OptionError, first_problem
from ap2zoo.architectures import ARCHITECTURES
from ap2zoo.calibration.parts import divide
from ap2zoo.calibration.pipeline import CalibrationOptions
from ap2zoo.commands.common import (
    DATA_HELP,
    Command,
    calibration_options,
    given_flags,
    refuse_classifier_options,
    torch_device,
    zoo_command,
)
from ap2zoo.commands.reading import data_options, pixel_options
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Images
from ap2zoo.data.items import described, training_record
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import only_table, open_data
from ap2zoo.frontends.huggingface import DEFAULT_BACKBONE
from ap2zoo.ir.anatomy import suits_input_noise
from ap2zoo.likelihood import Likelihood
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.classifier import Classifier, sample_pictures
from ap2zoo.publish.publishing import publish
from ap2zoo.publish.writing import check_writable
from ap2zoo.tables.train import table_options, train_table
from ap2zoo.tasks.choice import TaskName, image_task
from ap2zoo.training import backbones, loop
from ap2zoo.training.cross_fitting import train_head
from ap2zoo.training.distillation import with_teacher
from ap2zoo.training.linear_head import has_linear_head
from ap2zoo.training.preparation import Prepared, Trained, backbone_for, prepare
from ap2zoo.training.recipe import (
    FINE_TUNING,
    SGD,
    TUNING_LAYERS,
    DropoutIn,
    DropoutMode,
    Framing,
    Normalisation,
    Optimiser,
    Recipe,
    Tune,
    TunedLayers,
)

log = logging.getLogger(__name__)

_DEPENDENT_DEFAULTS = {
    "epochs": "1 to 4, by the number of images, or 20 with --tune head",
    "warm_start_epochs": "1 to 16, or 0 if --epochs is given",
    "learning_rate": "in proportion to its weights",
    "tune": "last-stage, or all for a convolutional one on small photos",
    "dropout_in": "last-stage, unless --tune all is given",
}
_SHARE_WITH_A_TEACHER = 0.5  # a head needs few labels, and a promise many
# The options that only training in epochs takes.
_FOR_EPOCHS = {
    *("epochs", "warm_start_epochs", "batch_size", "optimiser", "learning_rate", "search_epochs", "keep"),
    *("weight_decay", "flip", "shift", "validation_share", "compiled", "unlabelled", "dropout_mode"),
    *("channel_dropout", "dropout_in", "width", "normalisation", "blocks"),
}


def _recipe_option(flag: str, text: str, **details: Any) -> Callable[[Command], Command]:
    name = flag.removeprefix("--").replace("-", "_")
    default = Recipe.model_fields[name].default
    fine_tuning = FINE_TUNING | TUNING_LAYERS | _DEPENDENT_DEFAULTS
    others = [
        f"for {case}, {table[name]}"
        for case, table in (("a backbone", fine_tuning), ("sgd", SGD))
        if name in table
    ]
    if others and default is not None:
        text += f"  [default: {default}; {'; '.join(others)}]"
        return click.option(flag, help=text, **{"type": type(default), **details})
    return click.option(flag, default=default, help=text, **details)


@click.command()
@click.option("--data", required=True, multiple=True, help=f"{DATA_HELP} Repeatable.")
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), help="The model's folder; gets a new version."
)
@click.option(
    "--task",
    type=click.Choice(get_args(TaskName), case_sensitive=False),
    default="classification",
    help="One class for each image, or any number.",
)
@click.option(
    "--arch",
    help=f"{', '.join(ARCHITECTURES)}, or timm/NAME or hf/OWNER/NAME for a pretrained backbone.  "
    f"[default: a head on {DEFAULT_BACKBONE}; convnet for the built-in data sets and IDX files]",
)
@_recipe_option("--tune", "What is trained; the rest is frozen.", type=click.Choice(get_args(Tune)))
@_recipe_option(
    "--size",
    "The input's side in pixels.  "
    "[default: the backbone's, or 128 for a convolutional one on small photos; "
    "else that of IDX images, or 32]",
    type=int,
)
@_recipe_option(
    "--framing",
    "How a picture fills the input: stretched, padded, or cropped to its centre.  [default: stretch]",
    type=click.Choice(get_args(Framing)),
)
@_recipe_option("--width", "Multiplies the number of channels and hidden units.")
@_recipe_option(
    "--normalisation",
    "By the batch, or analytic throughout or only at the start. frozen keeps a backbone's statistics.  "
    "[default: none for lenet5, frozen for a backbone, else batch]",
    type=click.Choice(get_args(Normalisation)),
)
@_recipe_option(
    "--dropout-in",
    "Which layers get dropout under --tune all. With last-stage, ap2 stays cheap and close to sampling.",
    type=click.Choice(get_args(DropoutIn)),
)
@_recipe_option("--blocks", "How many of a transformer's last blocks are trained and get dropout.")
@_recipe_option("--dropout", "Rate of the dropout of single units, after every block.")
@_recipe_option(
    "--channel-dropout", "Drop whole channels of feature maps at this rate, and not single units."
)
@_recipe_option(
    "--dropout-mode",
    "Propagate the noise, sample it, or have none.",
    type=click.Choice(get_args(DropoutMode)),
)
@_recipe_option("--epochs", "Passes over the data.")
@_recipe_option("--warm-start-epochs", "Further epochs of the cheaper standard dropout, run first.")
@_recipe_option("--batch-size", "Images in a step.")
@_recipe_option(
    "--optimiser",
    "With adamw the rate falls linearly to zero; with sgd exponentially to a hundredth.",
    type=click.Choice(get_args(Optimiser)),
)
@_recipe_option("--learning-rate", "The peak rate, or where its search starts.")
@_recipe_option("--search-epochs", "Search for the learning rate, with trials of this many epochs.")
@_recipe_option("--weight-decay", "Of convolutions' and linear layers' weights.")
@_recipe_option("--balance", "Weigh the classes equally, however many images each has.", is_flag=True)
@_recipe_option("--flip", "Mirror images at random.", is_flag=True)
@_recipe_option("--shift", "Move images at random by up to this many pixels.")
@_recipe_option("--validation-share", "Share of the items that is kept for validation and calibration.")
@click.option(
    "--unlabelled",
    metavar="FOLDER",
    help="Further photos. The default model labels them for --arch, and then half of the labelled items certify.",
)
@click.option(
    "--keep",
    type=click.Choice(["best", "last"]),
    help="The epoch with the lowest validation loss, or the last.  [default: best; with --unlabelled, last]",
)
@click.option(
    "--samples", type=click.IntRange(0), default=0, help="Validation images to ship for the web page."
)
@click.option("--input-noise/--no-input-noise", default=True, help="Offer input_variance, where possible.")
@device_option
@click.option("--compile", "compiled", is_flag=True, help="Compile the step; on a GPU, also use bfloat16.")
@data_options
@pixel_options
@table_options
@calibration_options
@zoo_command
def train(
    data: tuple[str, ...],
    reading: DataOptions,
    out: Path,
    task: str,
    unlabelled: str | None,
    keep: str | None,
    samples: int,
    input_noise: bool,
    device: str,
    compiled: bool,
    effort: float,
    exact: bool,
    precision: Precision | None,
    target: tuple[str, ...],
    ignore: tuple[str, ...],
    category: tuple[str, ...],
    hidden: str,
    **choices: Any,
) -> None:
    """Train with analytic dropout, calibrate and export. After a kill, the same command resumes.

    With --target it trains a regression, which takes only --ignore, --category, --hidden, --encoding, --dropout,
    --total-rows, --effort, --seed and --threads, and does not resume.
    """
    if target or given_flags().keys() & {"ignore", "category", "hidden"}:
        if target:
            refuse_classifier_options("train")
        rate = choices["dropout"] if "dropout" in given_flags() else None
        settings = {"dropout": rate, "effort": effort, "seed": choices["seed"]}
        click.echo(train_table(only_table(data), reading, out, target, ignore, category, hidden, **settings))
        return
    device, kind = torch_device(device), image_task(task)
    data_set = open_data(data, reading, multilabel=kind.several_labels)
    if choices["arch"] is None:
        choices |= _default_architecture(data_set)
    further = _unlabelled_images(unlabelled, reading) if unlabelled else None
    if further and choices["validation_share"] is None:
        choices["validation_share"] = _SHARE_WITH_A_TEACHER
    recipe = _recipe(choices, len(data_set.main))
    check_writable(out)
    if trained := _trained_head(data_set, recipe, kind.likelihood):
        settings = recipe.model_dump(exclude=_FOR_EPOCHS)
    else:
        prepared = prepare(data_set, recipe)
        if further:
            shared = {
                name: choices[name] for name in ("framing", "antialias", "white_level", "balance", "seed")
            }
            teacher = _recipe({"arch": DEFAULT_BACKBONE, "tune": "head", **shared}, 0)
            prepared = with_teacher(prepared, data_set, further, teacher, kind.likelihood)
        if recipe.pretrained:
            tuned = backbones.tuned_layers(prepared.network, recipe, data_set.main)
            recipe = _recipe(choices, len(data_set.main) + len(further or ()), tuned)
        keep = keep or ("last" if further else "best")
        trained = _trained_in_epochs(prepared, recipe, kind.likelihood, out, device, compiled, keep)
        settings = recipe.model_dump()
    network, preprocessing, training, parts, folds = trained
    seen = fingerprints(training.values)
    test = data_set.test and data_set.load_unseen(data_set.test, preprocessing, data_set.classes, seen)
    model = Classifier(
        network,
        kind,
        preprocessing,
        data_set.classes,
        input_noise and suits_input_noise(network),
        trained_on=training_record(training),
        folds=folds,
        samples=sample_pictures(parts.fitting, samples),
        provenance={"recipe": settings, "training_images": len(training)},
    )
    options = CalibrationOptions(exact, effort, recipe.seed, precision=precision or "float32")
    click.echo(publish(model, out, parts, options, test or None))


def _default_architecture(data: DataSet) -> dict[str, str]:
    if data.main and isinstance(data.main.sources[0], np.ndarray):  # a built-in data set, or IDX files
        return {"arch": "convnet"}
    if "unlabelled" in given_flags():
        raise OptionError(
            "--unlabelled teaches a small network. Name one, as in --arch timm/resnet18.a1_in1k."
        )
    if refused := [flag for name, flag in given_flags().items() if name in {"tune", *_FOR_EPOCHS}]:
        raise OptionError(
            f"With no --arch, photos get a head on a frozen backbone, which takes no {refused[0]}. Leave that out, or "
            f"add --arch convnet to train from scratch, or --arch {DEFAULT_BACKBONE} to tune the backbone."
        )
    return {"arch": DEFAULT_BACKBONE, "tune": "head"}


def _unlabelled_images(source: str, reading: DataOptions) -> Images:
    """Any labels that they have are ignored."""
    if images := open_data(source, DataOptions(group_pattern=reading.group_pattern)).main:
        return images
    raise DataError(
        f"{source} holds only validation or test images. Give --unlabelled the folder of one split."
    )


def _trained_head(data: DataSet, recipe: Recipe, likelihood: Likelihood) -> Trained | None:
    """None unless a linear head is all that trains, and nothing asks for epochs."""
    if not recipe.pretrained or recipe.tune != "head" or given_flags().keys() & _FOR_EPOCHS:
        return None
    network, preprocessing = backbone_for(data, recipe)
    if not has_linear_head(network := simplify(network)):
        return None
    return train_head(network, preprocessing, data, recipe, likelihood)


def _trained_in_epochs(
    prepared: Prepared,
    recipe: Recipe,
    likelihood: Likelihood,
    out: Path,
    device: str,
    compiled: bool,
    keep: str,
) -> Trained:
    _, preprocessing, training, validation = prepared
    parts = divide(validation, recipe.seed, may_cross_fit=keep == "last")
    log.info("Training on %s, on %s", described(training), device)
    log.info("%d other items judge the epochs.", len(parts.fitting))
    # Choosing an epoch promises nothing, so it may use every photo of an item, but none of the held-out part.
    judges = np.flatnonzero(np.isin(np.asarray(validation.items), np.asarray(parts.fitting.items)))
    network = loop.train(
        prepared._replace(validation=validation.take(judges)),
        recipe,
        likelihood,
        out / ".checkpoints",
        device,
        compiled=compiled,
        keep_best=keep == "best",
    )
    return Trained(simplify(network), preprocessing, training, parts)


def _recipe(choices: dict[str, Any], images: int, tuned: TunedLayers | None = None) -> Recipe:
    try:
        return Recipe.chosen(images=images, tuned=tuned, **choices)
    except ValidationError as error:
        field, _, message = first_problem(error)
        raise OptionError(f"--{field.replace('_', '-')}: {message}.") from error
