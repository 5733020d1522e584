"""Related photos are one item, which lies on one side of every split and is one trial in every bound and interval."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.text import counted
from ap2zoo.data.class_matching import spelling_key
from ap2zoo.data.fingerprints import PICTURE_BYTES, Fingerprints, fingerprints, relatives
from ap2zoo.data.images import Pixels
from ap2zoo.data.splits import split_by_class

log = logging.getLogger(__name__)

# One other name in so many shares a trained item's mark. So trying all names does not single out the patients.
_NAMES_PER_MATCH = 100


def with_items(data: Pixels) -> Pixels:
    """Numbers the items, from the groups that the user declared and the near copies among the pictures."""
    if data.items is not None:
        return data
    firsts: dict[str | int, int] = {}
    groups = [None] * len(data) if data.groups is None else data.groups
    declared = np.array([firsts.setdefault(group or row, row) for row, group in enumerate(groups)])
    links = declared[relatives(data.values, fingerprints(data.values))]
    return replace(data, items=_leaders(links, len(data))[declared])


def _leaders(links: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """The best linked picture takes all that are within two links of it, and so on. So no chain grows into one item."""
    neighbours = defaultdict(set)
    for one, other in links.tolist():
        neighbours[one].add(other)
        neighbours[other].add(one)
    leaders, free = np.arange(count), set(neighbours)
    for leader in sorted(neighbours, key=lambda row: (-len(neighbours[row]), row)):
        if leader in free:
            near = neighbours[leader] & free
            members = {leader}.union(near, *(neighbours[row] for row in near)) & free
            leaders[list(members)] = leader
            free -= members
    return leaders


def one_of_each(data: Pixels, seed: int = 0) -> Pixels:
    """A random fair photo of each item, in random order: the independent trials that all statistics count."""
    data = with_items(data)
    order = np.random.default_rng(seed).permutation(data.fair_rows)
    # An item of many photos would tend to come early, so the photos are drawn apart from the items' order.
    _, drawn = np.unique(np.asarray(data.items)[order], return_index=True)
    rows = np.sort(order[drawn])
    return data.take(rows[np.random.default_rng(seed).permutation(len(rows))])


def split_by_item(
    data: Pixels, share: float, seed: int, together: NDArray[np.int64] | None = None
) -> tuple[Pixels, Pixels]:
    """The rest, and the fair photos of about `share` of the items that have any. Each has the same chance.

    `together` numbers the photos by sets of items that stay on one side.
    """
    data = with_items(data)
    items, fair = np.asarray(data.items if together is None else together), data.fair_rows
    firsts = fair[np.sort(np.unique(items[fair], return_index=True)[1])]
    labels = np.zeros(len(firsts)) if data.labels is None else data.labels[firsts]
    chosen = np.isin(items, items[firsts[split_by_class(labels, share, seed)[1]]])
    return data.take(np.flatnonzero(~chosen)), data.take(fair[chosen[fair]])


def first_photos(data: Pixels) -> NDArray[np.int64]:
    """The row of each item's first."""
    return np.sort(np.unique(np.asarray(with_items(data).items), return_index=True)[1])


def training_record(training: Pixels) -> Fingerprints:
    """What a bundle keeps of its training images: their fingerprints, and a short mark of each declared item."""
    if training.groups is None:
        return fingerprints(training.values)
    marks = _marks(training.groups, (_NAMES_PER_MATCH * len(set(training.groups))).bit_length())
    return np.hstack([fingerprints(training.values), marks[:, None].view(np.uint8)])


def item_marks(trained_on: Fingerprints) -> NDArray[np.uint32]:
    marks = trained_on[:, PICTURE_BYTES:].copy().reshape(-1).view("<u4")
    return marks[marks > 0]


def _marks(groups: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """So many bits of each name's hash, behind a 1 that shows their number. 0 stands for no declared item."""

    def mark(name: str) -> int:
        digest = hashlib.sha256(os.fsencode(spelling_key(name))).digest()
        return (1 << bits) + int.from_bytes(digest) % (1 << bits)

    return np.array([mark(name) if name else 0 for name in groups], "<u4")


def unseen(data: Pixels, trained_on: Fingerprints | None, groups: Sequence[str | None] = ()) -> Pixels:
    """Without the items that a model was trained on."""
    seen = trained_rows(data := with_items(data), trained_on, groups)
    if seen.all():
        raise DataError(
            f"All {len(data)} images were trained on, or are related to such images. "
            "Give photos of other items. Where items are declared, a new one needs a new name."
        )
    if not seen.any():
        return data
    log.info("Left out %d of %d images, which were trained on or are related to such.", seen.sum(), len(data))
    return data.take(np.flatnonzero(~seen))


def trained_rows(
    data: Pixels, trained_on: Fingerprints | None, groups: Sequence[str | None] = ()
) -> NDArray[np.bool_]:
    """Those of the items that a model was trained on, which are known by their pictures or their declared groups."""
    items, seen, trained_groups = np.asarray(data.items), np.zeros(len(data), bool), set(groups) - {None}
    if data.groups is not None:
        seen[:] = [group in trained_groups for group in data.groups]
    if trained_on is not None:
        seen[relatives(data.values, trained_on)[:, 0]] = True
        if data.groups is not None and len(marks := item_marks(trained_on)):
            seen |= np.isin(_marks(data.groups, int(marks[0]).bit_length() - 1), marks)
    return np.isin(items, items[seen])


def described(data: Pixels) -> str:
    return f"{counted(len(data), 'image')} of {counted(len(first_photos(data)), 'item')}"
