"""The pictures in a folder, without what operating systems and editors leave beside them."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ap2serve.errors import DataError
from ap2serve.images.formats import EXTENSIONS, FORMATS, is_tiff

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def image_files(folder: Path) -> list[Path]:
    """Every picture under `folder`, sorted, following links.

    A file named like a picture is always listed, so that a damaged one is reported when it is read.
    Any other file is listed if its content is a picture.
    """
    return list(walk_images(Path(folder)))


def is_stray(path: Path) -> bool:
    """Hidden, or made by the system: `.DS_Store`, `._photo.jpg`, `__MACOSX` and the like."""
    return path.name.startswith(".") or path.name in _SYSTEM_FOLDERS


def walk_images(
    folder: Path, suffixes: frozenset[str] = EXTENSIONS, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """`image_files`, one at a time."""
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as entries:  # a million paths would take 300 MB, and a system call each
            names = sorted((entry.name, entry.is_file(follow_symlinks=False)) for entry in entries)
    except OSError as error:
        raise DataError(f"The folder {folder} cannot be listed: {error.strerror}.") from error
    for name, is_plain in names:
        if is_stray(path := folder / name):
            continue
        if not is_plain and path.is_dir():
            yield from walk_images(path, suffixes, ancestors | {real})
        elif not is_plain and path.exists() and not path.is_file():
            continue  # reading a pipe or a device could block for ever
        elif path.suffix.lower() in suffixes or _holds_image(path):
            yield path


def _holds_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return is_tiff(file.read(4)) or bool(Image.open(file, formats=FORMATS))
    except Image.DecompressionBombError:
        return True
    except Exception:  # on other content, decoders raise nearly every built-in type
        return False
