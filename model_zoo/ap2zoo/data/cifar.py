"""The official binary archive of CIFAR-10."""

import tarfile
import zlib
from pathlib import Path

import numpy as np

from ap2serve.errors import DataError
from ap2zoo.data.images import Images

ARCHIVE = "cifar-10-binary.tar.gz"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes


def read_cifar(archive: Path) -> tuple[Images, Images]:
    """The training and the test images."""
    batches = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                if member.name.endswith(".bin") and (content := members.extractfile(member)):
                    batches[Path(member.name).name] = content.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"{archive} cannot be read: {error}") from error

    def images(prefix: str) -> Images:
        content = b"".join(batches[name] for name in sorted(batches) if name.startswith(prefix))
        if not content or len(content) % _RECORD or max(content[::_RECORD]) >= len(CLASSES):
            raise DataError(f"{archive} has no whole {prefix} file. Use the binary version, {ARCHIVE}.")
        records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
        pictures = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Images(list(pictures), [CLASSES[label] for label in records[:, 0]])

    return images("data_batch"), images("test_batch")
