"""From a data set and a recipe to an untrained network and the pixels to train it on."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from ap2serve.errors import DataError, OptionError
from ap2serve.internal import Preprocessing
from ap2zoo import architectures
from ap2zoo.calibration.parts import IMAGES_FOR_SETS, LEAST_IMAGES
from ap2zoo.data.class_matching import listed
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.splits import split_by_class
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import Network
from ap2zoo.passes.normalisation import normalised, with_gains
from ap2zoo.training import backbones
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)

_PHOTO_SIDE = 32
_IMAGES_FOR_STATISTICS = 2000
_UNBALANCED_FROM = 3  # times as many images in the largest class as in the smallest


class Prepared(NamedTuple):
    network: Network
    preprocessing: Preprocessing
    training: Pixels
    validation: Pixels


def prepare(data: DataSet, recipe: Recipe) -> Prepared:
    training_images, validation_images = _split(data, recipe)
    pixel_settings = recipe.model_dump(include={"antialias", "white_level"}, exclude_defaults=True)
    if recipe.pretrained:
        if recipe.width != 1 or recipe.normalisation not in (None, "frozen") or recipe.dropout_mode == "none":
            raise OptionError(
                f"{recipe.arch} is pretrained, so it takes no --width or --dropout-mode none, "
                "and no --normalisation but frozen or batch."
            )
        network, preprocessing = backbones.pretrained(recipe, len(data.classes), training_images)
        preprocessing = preprocessing.model_copy(update=pixel_settings)
        loaded = (images.load(preprocessing, data.classes) for images in (training_images, validation_images))
        return Prepared(network, preprocessing, *loaded)
    if recipe.tune != "all":
        raise OptionError(
            f"{recipe.arch} is not pretrained, so --tune {recipe.tune} would leave random layers."
        )
    if recipe.blocks or recipe.dropout_in != "tuned" or recipe.normalisation == "frozen":
        raise OptionError(
            f"{recipe.arch} is not pretrained, so it takes no --blocks, --dropout-in or --normalisation frozen."
        )
    shape = _input_shape(data.main, recipe.size)
    torch.manual_seed(recipe.seed)
    network = untrained(recipe, shape, len(data.classes))
    unscaled = Preprocessing(input_shape=shape, mean=(0,) * shape[0], std=(1,) * shape[0], **pixel_settings)
    training = training_images.load(unscaled, data.classes)
    validation = validation_images.load(unscaled, data.classes)
    return Prepared(network, _standardising(unscaled, training), training, validation)


def untrained(recipe: Recipe, shape: Sequence[int], classes: int) -> Network:
    """Draws the weights from torch's global generator."""
    dropout, channel_dropout = (
        (0, 0) if recipe.dropout_mode == "none" else (recipe.dropout, recipe.channel_dropout)
    )
    batch_norm = None if recipe.normalisation is None else recipe.normalisation == "batch"
    model = architectures.build(
        recipe.arch, shape, classes, dropout, recipe.width, batch_norm, channel_dropout
    )
    network = trace(model, shape)
    if recipe.normalisation == "analytic-init":
        return normalised(with_gains(network))
    return with_gains(network) if recipe.normalisation == "analytic" else network


def _split(data: DataSet, recipe: Recipe) -> tuple[Images, Images]:
    if not data.main:
        raise DataError("The data has no training split with labels. Add one, in a folder such as train/.")
    counts = data.main.counts()
    if data.main.labels is None or len(counts) < 2:
        raise DataError(
            "Training needs at least two classes. Put each class's images in a folder of its name, or add a label file."
        )
    (commonest, most), *_, (rarest, fewest) = counts.most_common()
    if most >= _UNBALANCED_FROM * fewest and not recipe.balance:
        advice = "The model will learn these odds; --balance makes it treat the classes as equally likely."
        log.warning("%r has %d images, and %r only %d. %s", commonest, most, rarest, fewest, advice)
    if data.validation:
        return data.main, data.validation
    if single := sorted(name for name, count in counts.items() if count == 1):
        raise DataError(
            f"There is only one image of {listed(single)}, which leaves none for validation. Add more, or leave "
            "the class out."
        )
    # A small set gives up to half of its images, so that calibration has enough however the classes round.
    wanted = max(IMAGES_FOR_SETS + len(counts), 2 * len(counts))
    share = max(recipe.validation_share, min(wanted / len(data.main), 0.5))
    rest, held_out = split_by_class(data.main.labels, share, recipe.seed)
    if len(held_out) < max(LEAST_IMAGES, len(counts) + 1):
        raise DataError(
            f"{len(data.main)} images leave only {len(held_out)} for calibration, which needs {LEAST_IMAGES} and "
            f"two of each class. Give at least {2 * max(LEAST_IMAGES, 2 * len(counts))}."
        )
    return data.main.take(rest), data.main.take(held_out)


def _input_shape(images: Images, side: int | None) -> tuple[Literal[1, 3], int, int]:
    """Arrays keep their own shape; files become small colour squares."""
    first = images.sources[0]
    if not isinstance(first, np.ndarray):
        return 3, side or _PHOTO_SIDE, side or _PHOTO_SIDE
    return 1 if first.ndim == 2 else 3, side or first.shape[0], side or first.shape[1]


def _standardising(preprocessing: Preprocessing, training: Pixels) -> Preprocessing:
    levels = training.values[:: max(len(training) // _IMAGES_FOR_STATISTICS, 1)] / np.float32(255)
    mean = levels.mean((0, 2, 3), dtype=np.float64).round(3)
    std = levels.std((0, 2, 3), dtype=np.float64).round(3).clip(0.01)
    return preprocessing.model_copy(update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())})
