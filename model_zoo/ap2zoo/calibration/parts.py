"""Divides calibration data into the part that is fitted to and the part that is only measured on."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ap2serve.errors import DataError
from ap2serve.internal import MOST_CALIBRATION_IMAGES, Preprocessing
from ap2zoo.data.class_matching import listed
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.images import Pixels
from ap2zoo.data.splits import split_by_class

log = logging.getLogger(__name__)

LEAST_IMAGES = 40
IMAGES_FOR_SETS = 50  # the held-out part of these supports the default coverage
_IMAGES_A_CLASS = 5  # below this, a fair sample of the traffic misses some classes
_HELD_OUT_SHARE = 0.4
_HELD_OUT_SHARE_WITHOUT_LABELS = 0.1


class Parts(NamedTuple):
    """Both in random order. `held_out` fits nothing but the prediction sets and the decisions' bounds."""

    fitting: Pixels
    held_out: Pixels


def calibration_parts(
    data: DataSet, preprocessing: Preprocessing, classes: Sequence[str], seed: int
) -> Parts:
    return divide(data.for_calibration().load(preprocessing, classes), classes, seed)


def divide(data: Pixels, classes: Sequence[str], seed: int = 0) -> Parts:
    if len(data) < LEAST_IMAGES:
        raise DataError(
            f"Calibration needs at least {LEAST_IMAGES} images that were not trained on, and has {len(data)}. "
            "A few hundred are better."
        )
    order = np.random.default_rng(seed).permutation(len(data))[:MOST_CALIBRATION_IMAGES]
    if len({data.values[index].tobytes() for index in order[:1000]}) < LEAST_IMAGES / 2:
        raise DataError(
            "The calibration images are nearly all alike, as the model sees them. Give varied ones."
        )
    if data.labels is None:
        rest, held_out = split_by_class(np.zeros_like(order), _HELD_OUT_SHARE_WITHOUT_LABELS, seed)
    else:
        several = data.labels.ndim == 2  # labels for each image, as booleans
        present = set((data.labels.nonzero()[1] if several else data.labels).tolist())
        is_sparse = several or len(data) < _IMAGES_A_CLASS * len(classes)
        if missing := [name for index, name in enumerate(classes) if index not in present]:
            lack = f"The calibration data has no images of {listed(missing)}, which"
            if not is_sparse:
                raise DataError(
                    f"{lack} would then count as unfamiliar. Add some, or give a folder of unlabelled images."
                )
            log.warning("%s may then count as unfamiliar more often.", lack)
        # Splitting each class would keep every class of one image out of the held-out part.
        rest, held_out = split_by_class(
            np.zeros_like(order) if is_sparse else data.labels[order], _HELD_OUT_SHARE, seed
        )
    return Parts(data.take(order[rest]), data.take(order[held_out]))
