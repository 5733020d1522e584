"""The official archives of CIFAR-10, binary or Python, once unpacked."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2zoo.data.entries import Entry
from ap2zoo.data.splits import Split

ARCHIVE = "cifar-10-binary.tar.gz"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_USUAL_NAMES = (ARCHIVE, "cifar-10-python.tar.gz", "cifar-10-batches-bin", "cifar-10-batches-py")
_BATCHES: dict[Split, str] = {"train": "data_batch_[0-9]", "test": "test_batch"}
_RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes


def find_cifar(folder: Path) -> Path | None:
    """The folder itself if it holds the batches, or else an archive or unpacked one in it."""
    if any((folder / name).is_file() for name in ("data_batch_1", "data_batch_1.bin")):
        return folder
    return next((folder / name for name in _USUAL_NAMES if (folder / name).exists()), None)


def read_cifar(source: Path) -> list[Entry]:
    folder, entries = find_cifar(source) or source, []
    for split, pattern in _BATCHES.items():
        if not (files := sorted(folder.glob(f"{pattern}.bin")) or sorted(folder.glob(pattern))):
            raise DataError(f"{folder} has no {split} batch. Use CIFAR-10's binary or Python version.")
        records = np.concatenate(list(map(_records, files)))
        pictures = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        entries += [Entry(one, (CLASSES[k],), split) for one, k in zip(pictures, records[:, 0], strict=True)]
    return entries


def _records(file: Path) -> NDArray[np.uint8]:
    try:
        if file.suffix == ".bin":
            records = np.fromfile(file, np.uint8).reshape(-1, _RECORD)
        else:
            batch = _BatchUnpickler(io.BytesIO(file.read_bytes()), encoding="bytes").load()
            planes = np.frombuffer(batch[b"data"].state[-1], np.uint8).reshape(-1, _RECORD - 1)
            records = np.column_stack([np.array(batch[b"labels"], np.uint8), planes])
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(f"{file} is not a whole CIFAR-10 batch: {error}") from error
    if not len(records) or records[:, 0].max() >= len(CLASSES):
        raise DataError(f"{file} is not a whole CIFAR-10 batch: it has no labels from 0 to 9.")
    return records


class _Inert:
    """Takes the place of NumPy's classes. An array's state ends with its raw bytes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _BatchUnpickler(pickle.Unpickler):
    """Imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> type[_Inert]:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")
