"""Well-known data sets, downloaded by name and checked against their published checksums."""

import hashlib
import http.client
import logging
import os
import shutil
import urllib.request
from pathlib import Path
from typing import NamedTuple

from ap2serve.bundle.staging import staging
from ap2serve.errors import DataError
from ap2zoo.data import cifar

log = logging.getLogger(__name__)

_TIMEOUT_S = 60
_DEBIAN_DATA = Path("/usr/share/datasets")


class Published(NamedTuple):
    base_url: str
    md5: dict[str, str]
    classes: tuple[str, ...]


FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

PUBLISHED = {
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        FASHION_CLASSES,
    ),
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        tuple("0123456789"),
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {cifar.ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
        cifar.CLASSES,
    ),
}


def fetch(name: str) -> Path:
    """The folder with the data set's files: Debian's package if installed, or else the cache."""
    published = PUBLISHED[name]
    if all((_DEBIAN_DATA / name / file).is_file() for file in published.md5):
        return _DEBIAN_DATA / name
    folder = Path(os.environ.get("AP2_DATA_DIR") or Path.home() / ".cache" / "ap2serve") / name
    for file, md5 in published.md5.items():
        if not (folder / file).is_file():
            _download(published.base_url + file, md5, folder / file)
    return folder


def _download(url: str, md5: str, target: Path) -> None:
    log.info("Downloading %s", url)
    try:
        with staging(target.parent) as staged:
            partial = staged / target.name
            with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as reply, partial.open("wb") as file:
                shutil.copyfileobj(reply, file)
            found = hashlib.md5(partial.read_bytes(), usedforsecurity=False).hexdigest()
            if found != md5:
                raise DataError(f"{url} has the checksum {found}, not the published {md5}. It was discarded.")
            partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"{url} cannot be downloaded: {error}. Put the file in {target.parent}.") from error
