"""From what a label file calls an image to its file: a path, a bare name, an id, or a labelling tool's address."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ap2serve.errors import DataError
from ap2serve.images.folders import is_stray
from ap2serve.images.formats import EXTENSIONS
from ap2serve.text import quoted
from ap2zoo.data.class_matching import composed
from ap2zoo.data.splits import split_mentioned

log = logging.getLogger(__name__)

_DEPTH = 4  # of the folders that are searched; ImageNet's lie this deep
_ADDRESS = re.compile(r"\w+://|/data/(upload|local-files)/")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # that Label Studio puts before a name


class ImageFinder:
    """Looks in `folder`, or else beside the label file. An address only gives a name; nothing is fetched."""

    def __init__(self, label_file: Path, folder: str | Path | None) -> None:
        self.folder = label_file.parent if folder is None else Path(folder).expanduser()
        if not self.folder.is_dir():
            raise DataError(f"There is no image folder {self.folder}.")
        self._label_file = label_file
        beside_images = folder is None and self.folder.name == "annotations"  # as in COCO's layout
        self._searched = self.folder.parent if beside_images else self.folder
        # Ids often start again from 1 in each split, so train.csv never finds its images in test/.
        self._split = split_mentioned(label_file.stem)

    def is_path(self, cell: str) -> bool:
        return Path(_parts(cell)[-1]).suffix.lower() in EXTENSIONS or self._at_path(cell) is not None

    def is_id(self, cell: str) -> bool:
        return bool(cell) and bool(self._matches(cell))

    def find(self, cells: list[str]) -> list[Path]:
        """Names are searched for only where no cell is a path, so that a missing file stays missing.

        One that is not found is reported by name when the images are read.
        """
        found = [self._at_path(cell) for cell in cells]
        if not any(found) and not any(found := [self._search(cell) for cell in cells]):
            lack = f"none of its images, such as {quoted(cells[0])}, is in {self.folder}"
            log.warning("%s: %s. Name their folder with --image-folder.", self._label_file, lack)
        return [
            file or self.folder / cell.replace("\\", "/") for file, cell in zip(found, cells, strict=True)
        ]

    def _at_path(self, cell: str) -> Path | None:
        """Lists made on Windows have backslashes, and macOS stores accented names decomposed."""
        portable = cell.replace("\\", "/")
        spellings = (cell, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
        paths = (self.folder / spelling for spelling in dict.fromkeys(spellings))
        return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 (never raises)

    def _search(self, cell: str) -> Path | None:
        files = [self._searched.joinpath(*parts) for parts in self._matches(cell)]
        if len(files) > 1 and len({file.resolve() for file in files}) > 1:
            raise DataError(
                f"{self._label_file}: {cell!r} could be {files[0]} or {files[1]}. "
                "Name the images' folder with --image-folder, or write whole paths."
            )
        return files[0] if files else None

    def _matches(self, cell: str) -> list[tuple[str, ...]]:
        """The files whose path ends as the cell does, or the other way round."""
        *folders, name = _parts(cell)
        is_address = _ADDRESS.match(cell)
        named = self._by_name.get(name, [])
        if is_address and not named:
            named = self._by_name.get(_UPLOAD_PREFIX.sub("", name), [])
        agreeing = [
            parts
            for parts in named
            if all(a == composed(b) for a, b in zip(reversed(folders), reversed(parts[:-1]), strict=False))
        ]
        return agreeing or (named if is_address else [])

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, ...]]]:
        """Each image's path within the folder, under its name, its name as uploaded, and its id."""
        index = defaultdict(list)
        for folder, children, names in os.walk(self._searched, followlinks=True):
            parts = Path(folder).relative_to(self._searched).parts
            children[:] = [
                child for child in sorted(children) if len(parts) < _DEPTH and self._may_hold(child)
            ]
            for name in sorted(names):
                stem, _, suffix = composed(name).rpartition(".")
                if f".{suffix.lower()}" in EXTENSIONS and not name.startswith("."):
                    for key in {stem, f"{stem}.{suffix}", f"{stem.replace(' ', '_')}.{suffix}"}:
                        index[key].append((*parts, name))
        return dict(index)

    def _may_hold(self, name: str) -> bool:
        """val.csv may well list a part of train/, but no list of another split's images is about test/."""
        splits = {self._split, split_mentioned(name)} - {None}
        is_other = len(splits) > 1 and ("test" in splits or self._split == "train")
        return not is_stray(Path(name)) and not is_other


def _parts(cell: str) -> list[str]:
    if _ADDRESS.match(cell):
        cell = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
    return [part for part in re.split(r"[/\\]", composed(cell)) if part != "."] or [""]
