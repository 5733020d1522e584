"""Divides calibration data into the part that is fitted to and the part that is only measured on."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.image_manifest import Guarantee
from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2serve.promises.decisions import MOST_CALIBRATION_IMAGES
from ap2serve.text import counted, listed
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.fingerprints import Fingerprints
from ap2zoo.data.images import Pixels, joined
from ap2zoo.data.items import described, item_marks, one_of_each, split_by_item, with_items

log = logging.getLogger(__name__)

LEAST_ITEMS = 40
ITEMS_FOR_SETS = 50  # the held-out part of these supports the default coverage
_ITEMS_A_CLASS = 5  # below this, a fair sample of the traffic misses some classes
_PLENTY, _PLENTY_OF_A_CLASS = 5000, 250  # items, from which holding some out costs little
_HELD_OUT_SHARE = 0.4
_HELD_OUT_SHARE_WITHOUT_LABELS = 0.1


class Parts(NamedTuple):
    """One photo of each item, in random order. `held_out` fits only the prediction sets and the decisions' bounds.

    With cross-fitting the two are one and the same.
    """

    fitting: Pixels
    held_out: Pixels
    strays: Pixels | None = None  # of none of the classes; they join `held_out` for the decisions' bounds

    @property
    def guarantee(self) -> Guarantee:
        return "cross-fitted" if self.fitting is self.held_out else "held-out"


def calibration_parts(
    data: DataSet,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    seed: int,
    trained_on: Fingerprints | None = None,
) -> Parts:
    chosen = data.for_calibration()
    if trained_on is not None and len(item_marks(trained_on)) and not any(chosen.groups or ()):
        raise DataError(
            "The model was trained on declared items, such as patients, and these photos declare none, so an item "
            "could both train and certify. Give --group-column or --group-pattern, as in training. If each "
            "photo shows another new item, give --group-pattern '(.+)'."
        )
    images = data.load_unseen(chosen, preprocessing, classes, trained_on)
    parts = divide(images, seed, may_cross_fit=True)
    check_classes(images, classes)
    return with_strays(parts, data, preprocessing)


def with_strays(parts: Parts, data: DataSet, preprocessing: Preprocessing) -> Parts:
    """As large a share of them certifies as of the other fair items, so that the trials are mixed as the traffic is."""
    if not data.strays:
        return parts
    others = data.validation or data.main
    items = one_of_each(
        replace(joined([others, data.strays]), labels=None).load(preprocessing, (), numbered=True)
    )
    rows = np.flatnonzero(np.asarray(items.files) >= len(others))
    count = math.ceil(len(rows) * len(parts.held_out) / max(len(items) - len(rows), 1))
    log.info("%s of none of the classes will count as errors if accepted.", counted(count, "item"))
    return parts._replace(strays=items.take(rows[:count]) or None)


def divide(data: Pixels, seed: int = 0, *, may_cross_fit: bool = False) -> Parts:
    """Cross-fitting is for items by whose labels nothing is chosen, as a best epoch would be."""
    data = with_items(data)
    trials = one_of_each(data, seed).take(slice(MOST_CALIBRATION_IMAGES))
    if len(trials) < LEAST_ITEMS:
        raise DataError(
            f"Calibration needs at least {LEAST_ITEMS} items, and has {len(trials)} in {counted(len(data), 'image')}. "
            "Photos that are nearly alike, or in one group, are one item. A few hundred items are better."
        )
    if len(trials) < len(data.fair_rows):
        log.info("Calibration has %s, and counts one photo of each item.", described(data))
    if may_cross_fit and trials.labels is not None and not _are_plenty(trials.labels):
        return Parts(trials, trials)
    share = _HELD_OUT_SHARE_WITHOUT_LABELS if data.labels is None else _HELD_OUT_SHARE
    return Parts(*split_by_item(trials, share, seed))


def _are_plenty(labels: NDArray[Any]) -> bool:
    counts = labels.sum(0) if labels.ndim == 2 else np.bincount(labels)
    return len(labels) >= _PLENTY and counts.min() >= _PLENTY_OF_A_CLASS


def check_classes(data: Pixels, classes: Sequence[str]) -> None:
    """Of calibration images that the user chose, which may have left a class out by mistake."""
    if data.labels is None:
        return
    several = data.labels.ndim == 2  # labels for each image, as booleans
    present = set((data.labels.nonzero()[1] if several else data.labels).tolist())
    if missing := [name for index, name in enumerate(classes) if index not in present]:
        lack = f"The calibration data has no images of {listed(missing)}, which"
        if not several and len(data) >= _ITEMS_A_CLASS * len(classes):
            raise DataError(
                f"{lack} would then count as unfamiliar. Add some, or give a folder of unlabelled images."
            )
        log.warning("%s may then count as unfamiliar more often.", lack)
