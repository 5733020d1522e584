"""Doubtful relatives: photos of one thing that the hashes took for several items. They stay in one fold or split.

A head learns by heart only what is close in its own features, so an item is joined to its nearest one there.
Joining strangers costs no trial, but it makes their answers worse than a new photo's. So it takes a reason.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ap2zoo.data.images import Pixels
from ap2zoo.data.splits import one_label_each

_ALIKE_WITHIN = 0.2  # one less the cosine of centred features
_MOST_OF_A_CLASS = 0.2  # so that every fold's head still learns the class
_BATCH = 256
_THUMBNAIL = 8, 8


def lookalikes_by_thumbnail(data: Pixels) -> NDArray[np.int64]:
    """For a network that has no features yet. Strangers' thumbnails can be alike too, so that alone is no reason."""
    greys = (Image.fromarray(picture.mean(0, dtype=np.float32)) for picture in data.values)
    small = np.stack([np.asarray(grey.resize(_THUMBNAIL, Image.Resampling.BOX)).ravel() for grey in greys])
    small -= small.mean(1, keepdims=True)
    return lookalikes(data, small / small.std(1, keepdims=True).clip(1e-3), alike_within=-np.inf)


def lookalikes(
    data: Pixels, features: NDArray[np.float32], alike_within: float = _ALIKE_WITHIN
) -> NDArray[np.int64]:
    """A number for each photo that its item and that item's lookalikes share. They are all of one class."""
    _, firsts, item = np.unique(np.asarray(data.items), return_index=True, return_inverse=True)
    labels = np.unique(one_label_each(np.asarray(data.labels)[firsts]), return_inverse=True)[1]
    directions = np.zeros((len(firsts), features.shape[1]), np.float32)
    np.add.at(directions, item, features - features.mean(0))
    nearest, distances = _nearest(directions)
    # Where the hashes found several photos of a thing, they have missed some too. Each such item earns a join.
    undeclared = item if data.groups is None else item[~data.groups.astype(bool)]
    joins = max((np.bincount(undeclared) > 1).sum(), (distances < alike_within).sum())
    sets, most = [[one] for one in range(len(firsts))], np.ceil(_MOST_OF_A_CLASS * np.bincount(labels))
    for one in np.argsort(distances, kind="stable")[:joins]:
        other, label = nearest[one], labels[one]
        joined = sets[one] + sets[other]
        if sets[one] is not sets[other] and labels[other] == label and len(joined) <= most[label]:
            for member in joined:
                sets[member] = joined
    return np.array([sets[one][0] for one in item])


def _nearest(directions: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Trying all pairs takes far less time than the backbone did, and less than building an index."""
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-12)
    nearest, distances = [], []
    for start in range(0, len(directions), _BATCH):
        cosines = directions[start : start + _BATCH] @ directions.T
        np.fill_diagonal(cosines[:, start:], -1)
        nearest.append(cosines.argmax(1))
        distances.append(1 - cosines.max(1))
    return np.concatenate(nearest), np.concatenate(distances)
