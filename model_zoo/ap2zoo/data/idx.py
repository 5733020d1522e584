"""The IDX files of MNIST and its relatives."""

import gzip
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2serve.text import counted
from ap2zoo.data.entries import Entry
from ap2zoo.data.splits import Split

_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"


def read_idx(folder: Path, classes: Sequence[str]) -> list[Entry]:
    """Given on its own, the `t10k` pair is no split, as a folder `test` is none."""
    training = _read_pair(folder, "train", classes, "train")
    return training + _read_pair(folder, "t10k", classes, "test" if training else None)


def _read_pair(folder: Path, name: str, classes: Sequence[str], split: Split | None) -> list[Entry]:
    """The images and their labels, packed or not."""
    images = sorted(path for path in folder.glob(f"{name}-images?idx3-ubyte*") if path.is_file())
    labels = sorted(path for path in folder.glob(f"{name}-labels?idx1-ubyte*") if path.is_file())
    if bool(images) != bool(labels):
        raise DataError(
            f"{folder} has no {name}-{'labels' if images else 'images'} file to go with the other."
        )
    if not images:
        return []
    pictures, numbers = _read_array(images[0], 3), _read_array(labels[0], 1)
    if len(pictures) != len(numbers):
        raise DataError(
            f"{images[0]} has {counted(len(pictures), 'image')}, but {labels[0]} has {counted(len(numbers), 'label')}."
        )
    names = dict(enumerate(classes))
    return [
        Entry(one, (names.get(k, str(k)),), split) for one, k in zip(pictures, numbers.tolist(), strict=True)
    ]


def _read_array(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        content = path.read_bytes()
        if content.startswith(_GZIP):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    start = 4 + 4 * dimensions
    if len(content) < start or content[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise DataError(f"{path} is not an IDX file of bytes in {counted(dimensions, 'dimension')}.")
    shape = np.frombuffer(content, ">u4", dimensions, 4).tolist()
    if len(content) - start != math.prod(shape):
        raise DataError(
            f"{path} should hold {counted(math.prod(shape), 'value')} but holds {len(content) - start}."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
