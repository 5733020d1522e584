"""The names that splits go by, and fair, seeded splits that keep the classes' shares."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Split = Literal["train", "validation", "test"]

_RARE_BELOW = 30
_WORDS: dict[Split, str] = {
    "train": "train|training|trainval",
    "validation": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation",
}


def split_named(name: str) -> Split | None:
    """Of a name that is nothing more: `val`, `Training`."""
    return next((split for split, words in _WORDS.items() if re.fullmatch(words, name.lower())), None)


def split_mentioned(name: str) -> Split | None:
    """Also of `seg_train`, `test1` and `TrainImages`, but not of `latest` or `train_test`."""
    found = set(_splits_by_word(name).values()) - {None}
    return found.pop() if len(found) == 1 else None


def differ_in_split(names: Iterable[str]) -> bool:
    """Whether two are alike but for their splits: `seg_train` and `seg_test`, but not `train` and `test tube`."""
    splits = defaultdict(set)
    for name in names:
        rest = tuple(word for word, split in _splits_by_word(name).items() if not split)
        splits[rest].add(split_mentioned(name))
    return any(len(found - {None}) > 1 for found in splits.values())


def _splits_by_word(name: str) -> dict[str, Split | None]:
    words = re.findall(r"[^\W\d_]+", name.lower())
    return {word: split_named(re.sub("(set|data|images|labels)$", "", word)) for word in words}


def split_by_class(labels: ArrayLike, share: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Indices of the rest and of about `share` of each class. Split images with `split_by_item`, which calls this.

    Counts are rounded at random, so that all have the same chance. Rare classes are drawn from as one: otherwise a
    chosen image would leave more of its class among the rest than a new image finds there, and be easier.
    An image with several labels, as a row of booleans, counts for its rarest.
    """
    random = np.random.default_rng(seed)
    _, codes, sizes = np.unique(one_label_each(labels), return_inverse=True, return_counts=True)
    codes = np.where(sizes[codes] < _RARE_BELOW, len(sizes), codes)
    chosen = np.zeros(len(codes), bool)
    ends = share * np.cumsum([0, *np.bincount(codes)]) + np.random.default_rng([seed, 1]).random()
    for code, count in enumerate(np.diff(ends.astype(int))):
        chosen[random.permutation(np.flatnonzero(codes == code))[:count]] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def one_label_each(labels: ArrayLike) -> NDArray[Any]:
    if (labels := np.asarray(labels)).ndim == 1:
        return labels
    rarest = np.where(labels, labels.sum(0), np.inf).argmin(1)
    return np.where(labels.any(1), rarest.astype(str), "")
