"""A folder as data sets come: splits or none, with class folders, label files or no labels."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.images.folders import image_files, is_stray
from ap2serve.images.formats import EXTENSIONS
from ap2serve.text import listed
from ap2zoo.data.class_matching import composed
from ap2zoo.data.entries import Entry
from ap2zoo.data.label_columns import NoLabels, UnclearLabels
from ap2zoo.data.label_files import read_label_file
from ap2zoo.data.options import DataOptions
from ap2zoo.data.splits import Split, differ_in_split, split_mentioned, split_named

log = logging.getLogger(__name__)

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml")
# Other names may hold a model's predictions, or a competition's placeholders, so they must be asked for.
_LABEL_NAMES = re.compile(
    r"metadata|label|classes|annotation|instances|ground.?truth|^project-\d+-at-", re.IGNORECASE
)
_GUESSES = re.compile(r"submission|pred|score|result", re.IGNORECASE)
_CONTAINERS = "data|dataset|images?|imgs?|photos|pictures"
_BATCH = re.compile(  # images_001, HAM10000_images_part_1, a day, or a camera's 100CANON
    r"(.*[\W_])?(images?|imgs?|photos?|batch|part|chunk|shard|fold|split|set|session|run|day)[ _-]?\d+"
    r"|\d{4}[-_]\d\d[-_]\d\d|(?-i:\d{3}[A-Z_]{5})",
    re.IGNORECASE,
)
_NO_CLASS = re.compile(rf"{_CONTAINERS}|masks|thumbnails|unlabell?ed|unsorted", re.IGNORECASE)
_MOST_BESIDE_SPLITS = 10  # among more folders, `train` and `test` may be two words of a vocabulary


def read_folder(folder: Path, options: DataOptions, multilabel: bool) -> list[Entry]:
    reader = _FolderReader(options, multilabel)
    entries = reader.read(folder)
    if options.label_column and not reader.listed:
        raise DataError(
            f"--label-column is for a label file, and none was read in {folder}. Give that file as --data."
        )
    return entries


class _FolderReader:
    """A label file counts for more than class folders, and one within a split for more than one above it."""

    def __init__(self, options: DataOptions, multilabel: bool) -> None:
        self._options, self._multilabel = options, multilabel
        self.listed: set[Path] = set()  # the images whose labels came from a file

    def read(self, folder: Path, *, listed_above: bool = False) -> list[Entry]:
        said = self._options.folders
        if splits := _split_folders(folder, flat=said != "classes"):
            return self._read_splits(folder, splits)
        inner = _wrapped(folder)
        if inner and not _label_files(folder):
            return self.read(inner, listed_above=listed_above)
        files = image_files(folder)
        tops = sorted({_top(file, folder) for file in files if file.parent != folder})
        loose = next((file for file in files if file.parent == folder), None)
        doubtful = [] if said else _doubtful_classes(tops)
        has_classes = len(tops) > 1 and not loose and not doubtful and said != "batches"
        by_folder = [Entry(file, (composed(_top(file, folder).name),)) for file in files]
        if said != "classes" and (found := self._read_label_files(folder, {}, set(), guess=not has_classes)):
            return _named_as_folders(found, by_folder) if has_classes else found
        if inner:
            return self.read(inner, listed_above=listed_above)
        if not files:
            raise DataError(
                f"{folder} holds no images. If they are packed, give the archive or Parquet file."
            )
        if not tops or said == "batches" or (doubtful and listed_above):
            return list(map(Entry, files))
        if loose:
            raise DataError(f"{loose} is in no class folder. Move it into one, or out of {folder}.")
        if doubtful:
            raise DataError(
                f"{folder}: {listed(doubtful)} could be splits or batches, and no classes. Give --folders classes "
                "if each folder is a class, or --folders batches if none is. Otherwise move those that are none."
            )
        return by_folder

    def _read_splits(self, folder: Path, splits: dict[Path, Split]) -> list[Entry]:
        entries = [
            entry if split == "train" and entry.split else entry._replace(split=split)
            for child, split in splits.items()
            for entry in self.read(child, listed_above=bool(_label_files(folder)))
        ]
        labelled = [entry for entry in entries if entry.labels is not None]
        settled = {e.split for e in labelled if e.source in self.listed or self._options.folders == "classes"}
        if any(entry.split not in settled for entry in entries):
            by_folder = [entry for entry in labelled if entry.source not in self.listed]
            found = self._read_label_files(folder, splits, settled, guess=not labelled)
            found = [entry for entry in _named_as_folders(found, by_folder) if entry.split not in settled]
            replaced = {entry.split for entry in found}
            entries = [entry for entry in entries if entry.split not in replaced] + found
        used = {_top(entry.source, folder) for entry in entries}
        for other in _children(folder):
            if other not in splits and other not in used and other.name != "annotations":
                log.warning("%s is not used: it is not one of the train, validation and test folders.", other)
        return entries

    def _read_label_files(
        self, folder: Path, splits: dict[Path, Split], done: set[Split | None], *, guess: bool
    ) -> list[Entry]:
        """A file named for a split comes first. A competition's list of test images often has no labels."""
        parts: dict[Split | None, list[Entry]] = {}
        origins: dict[Split | None, Path] = {}
        for path in _label_files(folder):
            named = split_mentioned(path.stem)
            if named and named in done:
                continue
            if not named and "train" in parts:
                log.warning("%s is not used, since %s is.", path, origins["train"].name)
                continue
            optional = "train" in done or (named == "test" and (bool(parts) or (bool(splits) and not guess)))
            own = defaultdict(list)
            for entry in self._entries(path, guess, optional=optional):
                split = entry.split or named or splits.get(_top(entry.source, folder))
                own[split].append(entry._replace(split=split))
            for split, part in own.items():
                if parts.setdefault(split, part) != part:
                    raise DataError(
                        f"{origins[split]} and {path} both hold labels. Give one of them as --data."
                    )
                origins[split] = path
        rest = parts.pop(None, [])  # a list of all images may repeat those of a split
        entries = [entry for part in parts.values() for entry in part]
        claimed = {entry.source for entry in entries}
        entries += [entry for entry in rest if entry.source not in claimed]
        self.listed.update(entry.source for entry in entries)
        return entries

    def _entries(self, path: Path, guess: bool, *, optional: bool) -> list[Entry]:
        try:
            return read_label_file(path, self._options, self._multilabel, guess=guess)
        except UnclearLabels as error:
            if not optional:
                advice = "" if guess else " If the folders are the classes, give --folders classes."
                raise DataError(f"{error}{advice}") from error
            log.warning("Not used: %s", error)
        except NoLabels as error:
            if path.suffix != ".txt":  # which is more often a list of the classes
                cause = error if guess else f"{path} has no labelled images."
                log.warning("Not used: %s", cause)
        return []


def _entries_of(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not is_stray(path))
    except OSError as error:
        raise DataError(f"The folder {folder} cannot be listed: {error.strerror}.") from error


def _children(folder: Path) -> list[Path]:
    return [path for path in _entries_of(folder) if path.suffix.lower() not in EXTENSIONS and path.is_dir()]


def _label_files(folder: Path) -> list[Path]:
    """Those named for a split come first, led by training's. One that shares an image's name is that image's notes."""
    entries = _entries_of(folder)
    images = {path.stem for path in entries if path.suffix.lower() in EXTENSIONS}
    if (folder / "annotations").is_dir():  # COCO's
        entries += [path for path in _entries_of(folder / "annotations") if path.suffix == ".json"]
    texts = [path for path in entries if path.suffix.lower() in _LABEL_SUFFIXES and path.stem not in images]
    named = [path for path in texts if _LABEL_NAMES.search(path.stem) or split_mentioned(path.stem)]
    files = [path for path in named if not _GUESSES.search(path.stem) and path.is_file()]
    return sorted(files, key=lambda path: {"train": 0, None: 2}.get(split_mentioned(path.stem), 1))


def _wrapped(folder: Path) -> Path | None:
    """The only folder inside, where it is packaging and no class: `test/images`, or one around class folders."""
    children = _children(folder)
    if len(children) != 1 or any(path.suffix.lower() in EXTENSIONS for path in _entries_of(folder)):
        return None
    [inner] = children
    if inner.resolve() in (folder.resolve(), *folder.resolve().parents):
        return None
    packaging = inner.name.lower() == folder.name.lower() or re.fullmatch(_CONTAINERS, inner.name.lower())
    deeper = _wrapped(inner)
    has_parts = len(_children(inner)) > 1 or (deeper and _has_parts(deeper))
    return inner if packaging or has_parts or _label_files(inner) or _split_folders(inner) else None


def _has_parts(folder: Path) -> bool:
    return bool(_children(folder) or _label_files(folder))


def _split_folders(folder: Path, *, flat: bool = True) -> dict[Path, Split]:
    """Empty if the folders may be classes. With `flat`, `train` and `test` are splits even without any labels."""
    if not any(split_mentioned(child.name) for child in _children(folder)):
        return {}
    children = [child for child in _children(folder) if _holds_images(child, folder)]
    mentioned = {child: split for child in children if (split := split_mentioned(child.name))}
    others, several = len(children) - len(mentioned), len(set(mentioned.values())) > 1
    paired = others <= _MOST_BESIDE_SPLITS and differ_in_split(child.name for child in mentioned)
    lists = {split_mentioned(path.stem) for path in _label_files(folder)}
    has_labels = any(lists) or (paired and lists) or any(map(_has_parts, mentioned))
    alone = not others and (several or len(children) == 1)
    weighty = alone or paired or (several and others <= len(mentioned))
    named = {split_named(child.name) for child in mentioned}
    if not ((weighty and has_labels) or (alone and flat) or "train" in lists & named):
        return {}
    # Beside train/, a train_masks/ is something else.
    return {
        child: split for child, split in mentioned.items() if split_named(child.name) or split not in named
    }


def _doubtful_classes(folders: list[Path]) -> list[str]:
    """The names that are as likely to be splits or batches. `train` may be a vehicle, and `valid` a ticket."""
    batches = [folder for folder in folders if _BATCH.fullmatch(folder.name)]
    paired = differ_in_split(folder.name for folder in folders)
    return [
        folder.name
        for folder in folders
        if _NO_CLASS.fullmatch(folder.name)
        or (len(batches) > 1 and folder in batches)
        or (paired and split_mentioned(folder.name))
        or (
            split_named(folder.name) and (folder.name.lower() not in ("train", "valid") or _has_parts(folder))
        )
    ]


def _holds_images(child: Path, folder: Path) -> bool:
    leads_back = child.resolve() in (folder.resolve(), *folder.resolve().parents)
    return not leads_back and (
        any(path.suffix.lower() in EXTENSIONS for path in child.rglob("*")) or bool(image_files(child))
    )


def _top(file: Path, folder: Path) -> Path:
    return folder / file.relative_to(folder).parts[0] if file.is_relative_to(folder) else file


def _named_as_folders(found: list[Entry], by_folder: list[Entry]) -> list[Entry]:
    """Where a list only numbers the class folders, their names are kept."""
    classes = {entry.source: entry.labels for entry in by_folder}
    pairs = {(entry.labels, classes[entry.source]) for entry in found if entry.source in classes}
    names = dict(pairs)
    numbered = all(labels and len(labels) == 1 and labels[0].isdigit() for labels in names)
    if not numbered or not len(pairs) == len(names) == len(set(names.values())):
        return found
    return [entry._replace(labels=names.get(entry.labels, entry.labels)) for entry in found]
