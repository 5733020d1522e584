"""A set of images with their labels, before and after preprocessing."""

import logging
import math
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import Ap2Error, DataError
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.images import load_pixels

log = logging.getLogger(__name__)

_MAX_BYTES_IN_MEMORY = 1 << 30
_Element = TypeVar("_Element", bound=np.generic)


@dataclass(frozen=True)
class Pixels:
    """Images as the model sees them."""

    values: NDArray[np.uint8]  # (images, channels, height, width)
    labels: NDArray[np.int64] | None

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: NDArray[np.int64] | slice) -> "Pixels":
        labels = None if self.labels is None else self.labels[indices]
        if isinstance(indices, slice) or not isinstance(self.values, np.memmap):
            return Pixels(self.values[indices], labels)
        values = _allocate((len(indices), *self.values.shape[1:]))  # a large part must stay on disk too
        for row, index in enumerate(indices):
            values[row] = self.values[index]
        return Pixels(values, labels)

    def inputs(self, preprocessing: Preprocessing, batch: int = 32) -> Iterator[NDArray[np.float32]]:
        """The network's inputs, a batch at a time."""
        for start in range(0, len(self), batch):
            yield preprocessing.normalise(self.values[start : start + batch])


@dataclass(frozen=True)
class Images:
    """Files, or arrays shaped (height, width) or (height, width, 3). Labels are class names."""

    sources: Sequence[Path | NDArray[np.uint8]]
    labels: Sequence[str] | None

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, indices: NDArray[np.int64]) -> "Images":
        labels = None if self.labels is None else [self.labels[index] for index in indices]
        return Images([self.sources[index] for index in indices], labels)

    def load(self, preprocessing: Preprocessing, classes: Sequence[str]) -> Pixels:
        """Decodes every image once. An unreadable file is reported and left out."""
        labels = None if self.labels is None else _class_indices(self.labels, classes)
        values = _allocate((len(self), *preprocessing.input_shape))
        readable: list[int] = []
        for index, source in enumerate(self.sources):
            try:
                values[len(readable)] = load_pixels(source, preprocessing, name=_name(source, index))
            except Ap2Error as error:
                log.warning("Skipped: %s", error)
            else:
                readable.append(index)
        if not readable:
            raise DataError(f"None of the {len(self)} images can be read.")
        return Pixels(values[: len(readable)], None if labels is None else labels[readable])


def _name(source: Path | NDArray[np.uint8], index: int) -> str:
    return str(source) if isinstance(source, Path) else f"image {index}"


def _class_indices(labels: Sequence[str], classes: Sequence[str]) -> NDArray[np.int64]:
    index_of = {unicodedata.normalize("NFC", name): index for index, name in enumerate(classes)}
    # A folder cannot be called "T-shirt/top", so the usual stand-ins match too, and so does "T-shirt".
    for name, index in list(index_of.items()):
        for stand_in in "_- ":
            index_of.setdefault(name.replace("/", stand_in), index)
        start = name.partition("/")[0]
        if start != name and sum(other.partition("/")[0] == start for other in classes) == 1:
            index_of[start] = index
    found = set(labels)
    if not found & index_of.keys() and found <= {str(index) for index in range(len(classes))}:
        return np.array([int(label) for label in labels], np.int64)
    if unknown := sorted(found - index_of.keys()):
        raise DataError(
            f"The data has labels that the model does not know: {listed(unknown)}. "
            f"Its classes are {listed(classes)}."
        )
    return np.array([index_of[label] for label in labels], np.int64)


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _allocate(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if math.prod(shape) <= _MAX_BYTES_IN_MEMORY:
        return np.empty(shape, np.uint8)
    return disk_array(shape, np.uint8)


def disk_array(shape: tuple[int, ...], dtype: type[_Element]) -> NDArray[_Element]:
    with tempfile.TemporaryFile() as backing:  # the mapping outlives the handle
        return np.memmap(backing, dtype, "w+", shape=shape)
