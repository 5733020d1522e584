"""A set of images with their labels, before and after preprocessing."""

import logging
import math
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2serve.inference.files import read_batches
from ap2zoo.data.class_matching import class_indices

log = logging.getLogger(__name__)

_MAX_BYTES_IN_MEMORY = 1 << 30
_MOST_COPIED_BYTES = 1 << 28
_MOST_DOUBTED_SHARE = 0.01
_Element = TypeVar("_Element", bound=np.generic)


class _Rows:
    """Stands for a part of an array that is too large to copy. An index reads just those rows."""

    def __init__(self, whole: NDArray[np.uint8], rows: NDArray[np.int64]) -> None:
        self.whole, self.rows, self.shape = whole, rows, (len(rows), *whole.shape[1:])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice | NDArray[np.int64]) -> NDArray[np.uint8]:
        return np.asarray(self.whole[self.rows[index]])


@dataclass(frozen=True)
class Pixels:
    """Images as the model sees them."""

    values: NDArray[np.uint8]  # (images, channels, height, width)
    labels: NDArray[Any] | None  # class numbers, or booleans (images, classes) for multi-label
    files: NDArray[Any] | None = None  # the names of those that came from files
    groups: NDArray[Any] | None = None  # as in `Images`
    items: NDArray[np.int64] | None = None  # a number that related photos share, once `with_items` has looked
    picked: NDArray[np.bool_] | None = None  # as in `Images`
    folds: NDArray[np.int64] | None = None  # of those that a head was trained on, for cross-fitting

    def __len__(self) -> int:
        return len(self.values)

    @property
    def fair_rows(self) -> NDArray[np.int64]:
        """Those that may certify, and be measured on."""
        return np.arange(len(self)) if self.picked is None else np.flatnonzero(~self.picked)

    def take(self, indices: NDArray[np.int64] | slice) -> "Pixels":
        columns = self.labels, self.files, self.groups, self.items, self.picked, self.folds
        others: list[Any] = [None if column is None else column[indices] for column in columns]
        values: Any = self.values
        if not isinstance(values, _Rows):
            values = _Rows(values, np.arange(len(self)))
        values = _Rows(values.whole, values.rows[indices])
        return Pixels(values if math.prod(values.shape) > _MOST_COPIED_BYTES else values[:], *others)

    def inputs(self, preprocessing: Preprocessing, batch: int = 32) -> Iterator[NDArray[np.float32]]:
        """The network's inputs, a batch at a time."""
        for start in range(0, len(self), batch):
            yield preprocessing.normalise(self.values[start : start + batch])


@dataclass(frozen=True)
class Images:
    """Files, or arrays shaped (height, width) or (height, width, 3). A label is a class name, or a tuple of them."""

    sources: Sequence[Path | NDArray[np.uint8]]
    labels: Sequence[str | tuple[str, ...]] | None
    groups: Sequence[str | None] | None = None  # the item that the user declared for each, such as a patient
    vocabulary: Collection[str] = ()  # the whole data set's labels, which show how it numbers its classes
    picked: Sequence[bool] | None = (
        None  # true for one that is no fair sample of the traffic, and only trains
    )

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, indices: NDArray[np.int64]) -> "Images":
        labels = None if self.labels is None else [self.labels[index] for index in indices]
        groups = None if self.groups is None else [self.groups[index] for index in indices]
        picked = None if self.picked is None else [self.picked[index] for index in indices]
        return Images([self.sources[index] for index in indices], labels, groups, self.vocabulary, picked)

    def label_sets(self) -> list[tuple[str, ...]]:
        return [(label,) if isinstance(label, str) else label for label in self.labels or ()]

    def counts(self) -> Counter[str]:
        return Counter(name for names in self.label_sets() for name in names)

    def load(self, preprocessing: Preprocessing, classes: Sequence[str], *, numbered: bool = False) -> Pixels:
        """Decodes every image once. An unreadable file is reported and left out, and so is a rare doubtful one.

        With `numbered`, `files` holds each image's place in `sources`.
        """
        labels = None if self.labels is None else self.encoded(classes)
        values = _allocate((len(self), *preprocessing.input_shape))
        readable: list[int] = []
        names: list[str] = []
        doubted: list[str] = []
        picked = np.zeros(len(self), bool) if self.picked is None else np.array(self.picked)
        for batch in read_batches(self.sources, preprocessing, unreadable=_report_skipped):
            for index, name, pixels, reason in zip(
                batch.indices, batch.names, batch.pixels, batch.review_reasons, strict=True
            ):
                if reason:  # a server would never accept it, so it must neither train nor certify
                    if not picked[index]:  # a review queue gathers these, which says nothing of the rest
                        doubted.append(f"{name}. {reason}")
                    continue
                values[len(readable)] = pixels
                readable.append(index)
                names.append(name)
        if len(doubted) > _MOST_DOUBTED_SHARE * len(self):
            raise DataError(f"{len(doubted)} of {len(self)} images may be read wrongly, such as {doubted[0]}")
        for doubt in doubted:
            log.warning("Skipped: %s", doubt)
        if not readable:
            if len(self) == 1:
                raise DataError("The only image cannot be read.")
            raise DataError(f"None of the {len(self)} images can be read.")
        files = np.array(names, object) if isinstance(self.sources[0], Path) else None
        files = np.array(readable) if numbered else files
        groups = None if self.groups is None else np.array(self.groups, object)[readable]
        labels = None if labels is None else labels[readable]
        return Pixels(values[: len(readable)], labels, files, groups, picked=picked[readable])

    def encoded(self, classes: Sequence[str]) -> NDArray[Any]:
        sets = self.label_sets()
        indices = class_indices([name for names in sets for name in names], classes, self.vocabulary)
        if all(isinstance(label, str) for label in self.labels or ()):
            return indices
        matrix = np.zeros((len(self), len(classes)), bool)
        matrix[np.repeat(np.arange(len(self)), [len(names) for names in sets]), indices] = True
        return matrix


def joined(parts: Sequence[Images]) -> Images:
    """All have labels, or none has."""
    return Images(
        [source for part in parts for source in part.sources],
        [label for part in parts for label in part.labels or ()] or None,
        [group for part in parts for group in part.groups or [None] * len(part)],
        picked=[picked for part in parts for picked in part.picked or [False] * len(part)],
    )


def presence(labels: NDArray[Any], classes: int) -> NDArray[np.bool_]:
    """As (images, classes), whether an image has one label or several."""
    return labels if labels.ndim == 2 else labels[:, None] == np.arange(classes)


def _report_skipped(name: str, error: Exception) -> None:
    log.warning("Skipped: %s", error)


def _allocate(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if math.prod(shape) <= _MAX_BYTES_IN_MEMORY:
        return np.empty(shape, np.uint8)
    return disk_array(shape, np.uint8)


def disk_array(shape: tuple[int, ...], dtype: type[_Element]) -> NDArray[_Element]:
    with tempfile.TemporaryFile() as backing:  # the mapping outlives the handle
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            if hasattr(os, "posix_fallocate"):  # or a disk that fills up later kills the process, with SIGBUS
                os.posix_fallocate(backing.fileno(), 0, size)
        except OSError as error:
            raise DataError(
                f"{tempfile.gettempdir()} cannot hold {size / 1e9:.2g} GB of images: {error.strerror}. "
                "Free some space, or point TMPDIR at a larger disk."
            ) from error
        return np.memmap(backing, dtype, "w+", shape=shape)
