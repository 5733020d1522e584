"""From a data set and a recipe to an untrained network and the pixels to train it on."""

import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError, OptionError
from ap2serve.text import listed
from ap2zoo import architectures
from ap2zoo.calibration.parts import ITEMS_FOR_SETS, LEAST_ITEMS, check_classes
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import fingerprints
from ap2zoo.data.images import Images, Pixels, presence
from ap2zoo.data.items import described, first_photos, split_by_item, trained_rows, unseen, with_items
from ap2zoo.data.lookalikes import lookalikes_by_thumbnail
from ap2zoo.frontends.pytorch.trace import trace
from ap2zoo.ir.network import Network
from ap2zoo.passes.normalisation import normalised, with_gains
from ap2zoo.training import backbones
from ap2zoo.training.recipe import Recipe

log = logging.getLogger(__name__)

_PHOTO_SIDE = 32
_IMAGES_FOR_STATISTICS = 2000
_LARGEST_SHARE = 0.7  # of the sets of lookalikes; the small ones may hold under half of the items
_UNBALANCED_FROM = 3  # times as many images in the largest class as in the smallest


class Prepared(NamedTuple):
    network: Network
    preprocessing: Preprocessing
    training: Pixels
    validation: Pixels


def prepare(data: DataSet, recipe: Recipe) -> Prepared:
    if recipe.pretrained:
        network, preprocessing = backbone_for(data, recipe)
        return Prepared(network, preprocessing, *_split(data, preprocessing, recipe))
    _check_labels(data, recipe)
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
    pixel_settings: dict[str, Any] = _pixel_settings(recipe) | {
        "pad": recipe.framing == "pad",
        "resize": max(shape[1:]) if recipe.framing == "crop" else None,
    }
    unscaled = Preprocessing(input_shape=shape, mean=(0.5,) * shape[0], std=(1,) * shape[0], **pixel_settings)
    training, validation = _split(data, unscaled, recipe)
    return Prepared(network, _standardising(unscaled, training), training, validation)


def backbone_for(data: DataSet, recipe: Recipe) -> tuple[Network, Preprocessing]:
    _check_labels(data, recipe)
    if recipe.width != 1 or recipe.normalisation not in (None, "frozen") or recipe.dropout_mode == "none":
        raise OptionError(
            f"{recipe.arch} is pretrained, so it takes no --width or --dropout-mode none, "
            "and no --normalisation but frozen or batch."
        )
    network, preprocessing = backbones.pretrained(recipe, len(data.classes), data.main)
    return network, preprocessing.model_copy(update=_pixel_settings(recipe))


def _pixel_settings(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(include={"antialias", "white_level"}, exclude_defaults=True)


def untrained(recipe: Recipe, shape: Sequence[int], classes: int) -> Network:
    """Draws the weights from torch's global generator."""
    dropout, channel_dropout = (
        (0, 0) if recipe.dropout_mode == "none" else (recipe.dropout, recipe.channel_dropout)
    )
    batch_norm = None if recipe.normalisation is None else recipe.normalisation == "batch"
    plan = architectures.Plan(shape, classes, dropout, recipe.width, batch_norm, channel_dropout)
    network = trace(architectures.build(recipe.arch, plan), shape)
    if recipe.normalisation == "analytic-init":
        return normalised(with_gains(network))
    return with_gains(network) if recipe.normalisation == "analytic" else network


def _check_labels(data: DataSet, recipe: Recipe) -> None:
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


def loaded(data: DataSet, preprocessing: Preprocessing) -> tuple[Pixels, Pixels | None]:
    """The main images, and the validation split if the user made one."""
    main = with_items(data.main.load(preprocessing, data.classes))
    if not data.validation:
        return main, None
    validation = data.validation.load(preprocessing, data.classes)
    if len(main.fair_rows) < len(main):
        # A doubtful photo gives way to its fair relative, or only the items that raised no doubt would certify.
        related = trained_rows(main, fingerprints(validation.values), data.validation.groups or ())
        main = main.take(np.flatnonzero(~(related & np.asarray(main.picked))))
    groups = () if main.groups is None else list(main.groups)
    validation = unseen(validation, fingerprints(main.values), groups)
    check_classes(validation, data.classes)
    return main, validation


def _split(data: DataSet, preprocessing: Preprocessing, recipe: Recipe) -> tuple[Pixels, Pixels]:
    main, validation = loaded(data, preprocessing)
    return (main, validation) if validation else split_for_training(main, data.classes, recipe)


def check_items(data: Pixels, classes: Sequence[str]) -> None:
    present, items = presence(np.asarray(data.labels), len(classes)), np.asarray(data.items)
    if single := [name for name, own in zip(classes, present.T, strict=True) if len(set(items[own])) == 1]:
        raise DataError(
            f"There is only one item of {listed(single)}, which cannot be both learned and checked. Related "
            "photos are one item. Add photos of others, or leave the class out."
        )


def split_for_training(data: Pixels, classes: Sequence[str], recipe: Recipe) -> tuple[Pixels, Pixels]:
    """The training images, and the validation images, which are a fair sample of the other items."""
    check_items(data := with_items(data), classes)
    # Few items give up as much as half of their number, so that calibration has enough.
    wanted = max(ITEMS_FOR_SETS + len(classes), 2 * len(classes))
    items, together = len(first_photos(data)), lookalikes_by_thumbnail(data)
    share = max(recipe.validation_share, min(wanted / items, 0.5))
    while True:
        training, validation = split_by_item(data, share, recipe.seed, together)
        # A long chain of related photos, such as a video, is cut into several items. Its cuts must not leak.
        if training and validation:
            validation = unseen(validation, fingerprints(training.values))
        kept = len(first_photos(validation))
        if kept >= min(wanted - 1, items // 2) or share >= _LARGEST_SHARE:
            break
        share = min(1.1 * share, _LARGEST_SHARE)
    if kept < max(LEAST_ITEMS, len(classes)):
        raise DataError(
            f"{described(data)} leave only {kept} for calibration, which needs {LEAST_ITEMS}. Related photos "
            f"are one item. Give at least {2 * max(LEAST_ITEMS, len(classes))} items."
        )
    return training, validation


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
    if preprocessing.pad:  # the pictures are already padded in the colour of the mean
        mean = np.array(preprocessing.mean)
    return preprocessing.model_copy(update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())})
