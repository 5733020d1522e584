"""Doubtful relatives: photos of one thing that the hashes took for several items. They stay in one fold.

A head learns by heart only what is close in its own features, so an item is joined to its nearest one there.
Joining strangers costs no trial, but it makes their answers worse than a new photo's. So it takes a reason.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from usearch.compiled import MetricKind
from usearch.index import Index

from ap2zoo.data.images import Pixels
from ap2zoo.data.splits import one_label_each

_ALIKE_WITHIN = 0.2  # one less the cosine of centred features
_MOST_OF_A_CLASS = 0.2  # so that every fold's head still learns the class


def lookalikes(data: Pixels, features: NDArray[np.float32]) -> NDArray[np.int64]:
    """A number for each photo that its item and that item's lookalikes share. They are all of one class."""
    _, firsts, item = np.unique(np.asarray(data.items), return_index=True, return_inverse=True)
    labels = np.unique(one_label_each(np.asarray(data.labels)[firsts]), return_inverse=True)[1]
    directions = np.zeros((len(firsts), features.shape[1]), np.float32)
    np.add.at(directions, item, features - features.mean(0))
    nearest, distances = _nearest(directions)
    # Where the hashes found several photos of a thing, they have missed some too. Each such item earns a join.
    undeclared = item if data.groups is None else item[~data.groups.astype(bool)]
    joins = max((np.bincount(undeclared) > 1).sum(), (distances < _ALIKE_WITHIN).sum())
    sets, most = DisjointSet(range(len(firsts))), np.ceil(_MOST_OF_A_CLASS * np.bincount(labels))
    for one in np.argsort(distances, kind="stable")[:joins]:
        other, label = nearest[one], labels[one]
        if labels[other] == label and sets.subset_size(one) + sets.subset_size(other) <= most[label]:
            sets.merge(one, other)
    return np.array([sets[one] for one in item])


def _nearest(directions: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    rows, index = (
        np.arange(len(directions)),
        Index(ndim=directions.shape[1], metric=MetricKind.Cos, dtype="f32"),
    )
    index.add(rows, directions, threads=1)  # more threads would give another graph each time
    matches = index.search(directions, 2, threads=1)
    other = (matches.keys[:, 0] == rows).astype(int)
    return matches.keys[rows, other].astype(np.int64), matches.distances[rows, other]
