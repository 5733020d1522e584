"""`ap2 train`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
import numpy as np
from pydantic import ValidationError

from ap2serve.bundle.manifest import Precision
from ap2serve.errors import DataError, OptionError, first_problem
from ap2serve.flags import device_option
from ap2zoo.architectures import ARCHITECTURES
from ap2zoo.calibration.parts import LEAST_ITEMS, Parts, divide, with_strays
from ap2zoo.commands.common import (
    DATA_HELP,
    Command,
    calibration_options,
    given_flags,
    out_option,
    refuse_classifier_options,
    torch_device,
    zoo_command,
)
from ap2zoo.commands.reading import data_options, pixel_options
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Images
from ap2zoo.data.items import described
from ap2zoo.data.options import DataOptions
from ap2zoo.data.sources import only_table, open_data
from ap2zoo.frontends.huggingface import DEFAULT_BACKBONE
from ap2zoo.ir.anatomy import suits_input_noise
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.calibrating import CalibrationOptions
from ap2zoo.publish.classifier import Classifier, sample_pictures
from ap2zoo.publish.publishing import publish
from ap2zoo.publish.task import Task
from ap2zoo.publish.writing import check_writable
from ap2zoo.tables.train import table_options, train_table
from ap2zoo.tasks.choice import TaskName, image_task
from ap2zoo.training import backbones, loop
from ap2zoo.training.cross_fitting import train_head
from ap2zoo.training.distillation import with_teacher
from ap2zoo.training.linear_head import has_linear_head
from ap2zoo.training.preparation import backbone_for, prepare
from ap2zoo.training.recipe import FINE_TUNING, SGD, TUNING_LAYERS, Recipe, TunedLayers

log = logging.getLogger(__name__)

_DEPENDENT_DEFAULTS = {
    "epochs": "1 to 4, by the number of images, or 20 with --tune head",
    "warm_start_epochs": "1 to 16, or 0 if --epochs is given",
    "learning_rate": "in proportion to its weights",
    "tune": "last-stage, or all for a convolutional one on small photos; with no --arch, head",
    "dropout_in": "last-stage, unless --tune all is given",
}
_SHARE_WITH_A_TEACHER = 0.5  # a head needs few labels, and a promise many
# The options that only training in epochs takes.
_FOR_EPOCHS = {
    *("epochs", "warm_start_epochs", "batch_size", "optimiser", "learning_rate", "search_epochs", "keep"),
    *("weight_decay", "flip", "shift", "validation_share", "compiled", "unlabelled", "dropout_mode"),
    *("channel_dropout", "dropout_in", "width", "normalisation", "blocks"),
}


def _recipe_options(command: Command) -> Command:
    """An option whose default depends on others has none here, and `Recipe.chosen` fills it in."""
    cases = {"a backbone": FINE_TUNING | TUNING_LAYERS | _DEPENDENT_DEFAULTS, "sgd": SGD}
    for name, field in reversed(Recipe.model_fields.items()):
        if not (text := field.description):
            continue
        kind: Any = get_args(field.annotation)[0] if field.default is None else field.annotation
        others = "".join(f"; for {case}, {table[name]}" for case, table in cases.items() if name in table)
        depends = others and field.default is not None
        command = click.option(
            f"--{name.replace('_', '-')}",
            type=click.Choice(get_args(kind)) if get_origin(kind) is Literal else kind,
            is_flag=kind is bool,
            default=None if depends else field.default,
            help=f"{text}  [default: {field.default}{others}]" if depends else text,
        )(command)
    return command


@click.command()
@click.option("--data", required=True, multiple=True, help=f"{DATA_HELP} Repeatable.")
@out_option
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
@_recipe_options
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
def train(data: tuple[str, ...], reading: DataOptions, out: Path, task: str, **options: Any) -> None:
    """Train with analytic dropout, calibrate and export. After a kill, the same command resumes.

    With --target it trains a regression, which takes only --ignore, --category, --hidden, --encoding, --dropout,
    --total-rows, --effort, --seed and --threads, and does not resume.
    """
    if given_flags().keys() & {"target", "ignore", "category", "hidden"}:
        if options["target"]:
            refuse_classifier_options("train")
        settings = {
            name: options[name] for name in ("target", "ignore", "category", "hidden", "effort", "seed")
        }
        rate = options["dropout"] if "dropout" in given_flags() else None
        click.echo(train_table(only_table(data), reading, out, dropout=rate, **settings))
        return
    options["device"], kind = torch_device(options["device"]), image_task(task)
    data_set = open_data(data, reading, multilabel=kind.several_labels)
    if options["arch"] is None:
        options |= _default_architecture(data_set)
    further = _unlabelled_images(options["unlabelled"], reading) if options["unlabelled"] else None
    if further and options["validation_share"] is None:
        options["validation_share"] = _SHARE_WITH_A_TEACHER
    recipe = _recipe(options, len(data_set.main))
    check_writable(out)
    model, parts = _trained_head(data_set, kind, recipe) or _trained_in_epochs(
        data_set, further, kind, recipe, out, options
    )
    assert model.training is not None
    seen = fingerprints(model.training.values) if data_set.test else None
    test = data_set.test and data_set.load_unseen(data_set.test, model.preprocessing, model.classes, seen)
    model = replace(
        model,
        input_noise=options["input_noise"] and suits_input_noise(model.network),
        files=sample_pictures(parts.fitting, options["samples"]),
        provenance={**model.provenance, "training_images": len(model.training)},
    )
    precision: Precision = options["precision"] or "float32"
    chosen = CalibrationOptions(options["exact"], options["effort"], recipe.seed, precision=precision)
    click.echo(publish(model, out, with_strays(parts, data_set, model.preprocessing), chosen, test or None))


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


def _trained_head(data: DataSet, task: Task, recipe: Recipe) -> tuple[Classifier, Parts] | None:
    """None unless a linear head is all that trains, and nothing asks for epochs."""
    if not recipe.pretrained or recipe.tune != "head" or given_flags().keys() & _FOR_EPOCHS:
        return None
    if not data.validation and 0 < len(data.main) < LEAST_ITEMS:  # before a backbone is downloaded for them
        raise DataError(
            f"Training needs at least {LEAST_ITEMS} items, and has {len(data.main)}. A few hundred are better."
        )
    network, preprocessing = backbone_for(data, recipe)
    if not has_linear_head(network := simplify(network)):
        return None
    provenance = {"recipe": recipe.model_dump(exclude=_FOR_EPOCHS)}
    return train_head(
        Classifier(network, task, preprocessing, data.classes, provenance=provenance), data, recipe
    )


def _trained_in_epochs(
    data: DataSet, further: Images | None, task: Task, recipe: Recipe, out: Path, options: dict[str, Any]
) -> tuple[Classifier, Parts]:
    prepared, likelihood, device = prepare(data, recipe), task.likelihood, options["device"]
    if further:
        shared = {name: options[name] for name in ("framing", "antialias", "white_level", "balance", "seed")}
        teacher = _recipe({"arch": DEFAULT_BACKBONE, "tune": "head", **shared}, 0)
        prepared = with_teacher(prepared, data, further, teacher, likelihood)
    if recipe.pretrained:
        tuned = backbones.tuned_layers(prepared.network, recipe, data.main)
        recipe = _recipe(options, len(data.main) + len(further or ()), tuned)
    _, preprocessing, training, validation = prepared
    keep_best = options["keep"] == "best" if options["keep"] else not further
    parts = divide(validation, recipe.seed, may_cross_fit=not keep_best)
    log.info("Training on %s, on %s", described(training), device)
    log.info("%d other items judge the epochs.", len(parts.fitting))
    # Choosing an epoch promises nothing, so it may use every photo of an item, but none of the held-out part.
    judges = np.flatnonzero(np.isin(np.asarray(validation.items), np.asarray(parts.fitting.items)))
    prepared, checkpoints = prepared._replace(validation=validation.take(judges)), out / ".checkpoints"
    network = loop.train(
        prepared, recipe, likelihood, checkpoints, device, compiled=options["compiled"], keep_best=keep_best
    )
    model = Classifier(simplify(network), task, preprocessing, data.classes, training=training)
    return replace(model, provenance={"recipe": recipe.model_dump()}), parts


def _recipe(options: dict[str, Any], images: int, tuned: TunedLayers | None = None) -> Recipe:
    choices = {name: value for name, value in options.items() if name in Recipe.model_fields}
    try:
        return Recipe.chosen(images=images, tuned=tuned, **choices)
    except ValidationError as error:
        field, _, message = first_problem(error)
        raise OptionError(f"--{field.replace('_', '-')}: {message}.") from error
