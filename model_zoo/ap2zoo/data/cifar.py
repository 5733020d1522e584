"""The official archives of CIFAR-10, binary or Python, once unpacked."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import DataError
from ap2zoo.data.images import Images

ARCHIVE = "cifar-10-binary.tar.gz"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_USUAL_NAMES = (ARCHIVE, "cifar-10-python.tar.gz", "cifar-10-batches-bin", "cifar-10-batches-py")
_BATCH_NAME = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
_RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes


def find_cifar(folder: Path) -> Path | None:
    """The folder itself if it holds the batches, or else an archive or unpacked one in it."""
    if any((folder / name).is_file() for name in ("data_batch_1", "data_batch_1.bin")):
        return folder
    return next((folder / name for name in _USUAL_NAMES if (folder / name).exists()), None)


def read_cifar(source: Path) -> tuple[Images, Images]:
    """The training and the test images."""
    try:
        files = [file for file in source.iterdir() if _BATCH_NAME.fullmatch(file.name)]
        batches = {file.name: _records(source, file.name, file.read_bytes()) for file in files}
    except OSError as error:
        raise DataError(f"{source} cannot be read: {error}") from error

    def images(prefix: str) -> Images:
        parts = [batches[name] for name in sorted(batches) if name.startswith(prefix)]
        if not parts:
            raise DataError(f"{source} has no {prefix} file. Use CIFAR-10's binary or Python version.")
        records = np.concatenate(parts)
        pictures = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Images(list(pictures), [CLASSES[label] for label in records[:, 0]])

    return images("data_batch"), images("test_batch")


def _records(source: Path, name: str, content: bytes) -> NDArray[np.uint8]:
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
        else:
            batch = _BatchUnpickler(io.BytesIO(content), encoding="bytes").load()
            planes = np.frombuffer(batch[b"data"].state[-1], np.uint8).reshape(-1, _RECORD - 1)
            records = np.column_stack([np.array(batch[b"labels"], np.uint8), planes])
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(f"{name} in {source} is not a whole CIFAR-10 batch: {error}") from error
    if not len(records) or records[:, 0].max() >= len(CLASSES):
        raise DataError(f"{name} in {source} is not a whole CIFAR-10 batch: it has no labels from 0 to 9.")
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
