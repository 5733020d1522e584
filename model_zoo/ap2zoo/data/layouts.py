"""A folder as data sets come: splits or none, with class folders, label files or no labels."""

import logging
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.internal import EXTENSIONS, image_files, is_stray
from ap2zoo.data.label_columns import NoLabels, UnclearLabels
from ap2zoo.data.label_files import Entry, read_label_file
from ap2zoo.data.options import DataOptions
from ap2zoo.data.splits import Split, differ_in_split, split_mentioned, split_named

log = logging.getLogger(__name__)

Labelled = dict[Split | None, list[Entry]]  # under None where there are no splits
Unlabelled = dict[Split | None, list[Path]]

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
# Other names may hold a model's predictions, or a competition's placeholders, so they must be asked for.
_LABEL_NAMES = re.compile(r"metadata|label|classes|annotation|ground.?truth|^project-\d+-at-", re.IGNORECASE)
_GUESSES = re.compile(r"submission|pred|score|result", re.IGNORECASE)
_CONTAINERS = ("data", "dataset", "image", "images", "img", "imgs")
# Large sets come in numbered folders, such as images_001 or HAM10000_images_part_1.
_BATCH = re.compile(r"(?<![a-z])(image|img)s?[ _-]?(part[ _-]?)?\d+$", re.IGNORECASE)
_MOST_BESIDE_SPLITS = 10  # among more folders, `train` and `test` are two words of a vocabulary


def by_split(entries: list[Entry], default: Split | None = None) -> Labelled:
    parts: Labelled = defaultdict(list)
    for entry in entries:
        parts[entry.split or default].append(entry)
    return dict(parts)


class FolderReader:
    def __init__(self, options: DataOptions, multilabel: bool) -> None:
        self._options, self._multilabel = options, multilabel

    def read(self, folder: Path) -> tuple[Labelled, Unlabelled]:
        if splits := _split_folders(folder):
            return self._read_splits(folder, splits)
        inner = _wrapped(folder)
        if inner and not _label_files(folder):
            return self.read(inner)
        files = image_files(folder)
        tops = {file.relative_to(folder).parts[0] if file.parent != folder else None for file in files}
        has_classes = len(tops) > 1 and None not in tops
        only_batches = all(top and _BATCH.search(top) for top in tops)
        needed = not has_classes or only_batches or bool(self._options.label_column)
        if listed := self._read_label_files(folder, {}, set(), needed=needed):
            return _named_as_folders(listed, folder) if has_classes else listed, {}
        if inner:
            return self.read(inner)
        if not files:
            raise DataError(f"{folder} holds no images.")
        if tops == {None}:
            return {}, {None: files}
        if loose := next((file for file in files if file.parent == folder), None):
            raise DataError(f"{loose} is in no class folder. Move it into one, or out of {folder}.")
        if len(doubtful := sorted(top for top in tops if top and split_named(top))) > 1:
            advice = "If they are splits, give each its class folders or a metadata.csv."
            log.warning("%s: reading %s as classes. %s", folder, " and ".join(doubtful), advice)
        return {None: [Entry(file, (_class_of(file, folder),)) for file in files]}, {}

    def _read_splits(self, folder: Path, splits: dict[Path, Split]) -> tuple[Labelled, Unlabelled]:
        labelled: Labelled = {}
        unlabelled: Unlabelled = {}
        for child, split in splits.items():
            entries, files = self.read(child)
            for own, part in entries.items():
                labelled.setdefault(own if split == "train" and own else split, []).extend(part)
            for others in files.values():
                unlabelled.setdefault(split, []).extend(others)
        if unlabelled:
            needed = "train" not in labelled
            labelled = self._read_label_files(folder, splits, set(labelled), needed=needed) | labelled
        used = {_top(entry.file, folder) for part in labelled.values() for entry in part}
        for other in _children(folder):
            if other not in splits and other not in used:
                log.warning("%s is not used: it is not one of the train, validation and test folders.", other)
        return labelled, {split: files for split, files in unlabelled.items() if split not in labelled}

    def _read_label_files(
        self, folder: Path, splits: dict[Path, Split], done: set[Split | None], *, needed: bool
    ) -> Labelled:
        """A file named for a split comes first. Where folders give labels too, an unclear file is left out."""
        labelled: Labelled = {}
        origins: dict[Split | None, Path] = {}
        for path in sorted(_label_files(folder), key=lambda path: not split_mentioned(path.stem)):
            named = split_mentioned(path.stem)
            if named and named in done:
                continue
            if not named and "train" in labelled:
                log.warning("%s is not used, since %s is.", path, origins["train"].name)
                continue
            entries = [
                entry._replace(split=entry.split or named or splits.get(_top(entry.file, folder)))
                for entry in self._entries(path, needed and (named != "test" or not labelled), guess=needed)
            ]
            for split, part in by_split(entries).items():
                if labelled.setdefault(split, part) != part:
                    raise DataError(
                        f"{origins[split]} and {path} both hold labels. Give one of them as --data."
                    )
                origins[split] = path
        return labelled

    def _entries(self, path: Path, needed: bool, *, guess: bool) -> list[Entry]:
        try:
            return read_label_file(path, self._options, multilabel=self._multilabel, guess=guess)
        except UnclearLabels as error:
            if needed:
                raise
            log.warning("Not used: %s", error)
        except NoLabels as error:
            if path.suffix != ".txt":  # which is more often a list of the classes
                cause = error if needed else f"{path} has no labelled images."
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
    """Training's first. A file that shares an image's name is that image's own notes."""
    entries = _entries_of(folder)
    images = {path.stem for path in entries if path.suffix.lower() in EXTENSIONS}
    texts = [path for path in entries if path.suffix.lower() in _LABEL_SUFFIXES and path.stem not in images]
    named = [path for path in texts if _LABEL_NAMES.search(path.stem) or split_mentioned(path.stem)]
    files = [path for path in named if not _GUESSES.search(path.stem) and path.is_file()]
    return sorted(files, key=lambda path: split_mentioned(path.stem) != "train")


def _wrapped(folder: Path) -> Path | None:
    """The only folder inside, where it is packaging and no class: `seg_train/seg_train`, `test/images`."""
    children = _children(folder)
    if len(children) != 1 or any(path.suffix.lower() in EXTENSIONS for path in _entries_of(folder)):
        return None
    [inner] = children
    if inner.resolve() in (folder.resolve(), *folder.resolve().parents):
        return None
    packaging = inner.name.lower() in (folder.name.lower(), *_CONTAINERS)
    return inner if packaging or _label_files(inner) or _split_folders(inner) else None


def _split_folders(folder: Path) -> dict[Path, Split]:
    """Empty if the folders are classes, as `train` may be among vehicles, and `test tube` among things."""
    children = _children(folder)
    mentioned = {child: split for child in children if (split := split_mentioned(child.name))}
    named = {child: split for child, split in mentioned.items() if split_named(child.name)}
    kinds = set(mentioned.values())
    nothing_else = len(mentioned) == len(children) and (len(kinds) > 1 or len(children) == 1)
    mostly = len(kinds) > 1 and 2 * len(mentioned) >= len(children)
    weighty = mostly or "train" in named.values()
    has_parts = weighty and any(_children(path) or _label_files(path) for path in mentioned)
    listed = {split_mentioned(path.stem) for path in _label_files(folder)} if weighty else set()
    is_listed = "train" in listed or (listed and len(kinds) > 1)
    paired = len(children) - len(mentioned) <= _MOST_BESIDE_SPLITS and differ_in_split(
        c.name for c in mentioned
    )
    if not (nothing_else or has_parts or is_listed or paired or (mostly and "validation" in named.values())):
        return {}
    # Beside train/, a train_masks/ is something else.
    chosen = {
        child: split for child, split in mentioned.items() if child in named or split not in named.values()
    }
    return {child: split for child, split in chosen.items() if _holds_images(child, folder)}


def _holds_images(child: Path, folder: Path) -> bool:
    leads_back = child.resolve() in (folder.resolve(), *folder.resolve().parents)
    return not leads_back and (
        any(path.suffix.lower() in EXTENSIONS for path in child.rglob("*")) or bool(image_files(child))
    )


def _top(file: Path, folder: Path) -> Path:
    return folder / file.relative_to(folder).parts[0] if file.is_relative_to(folder) else file


def _class_of(file: Path, folder: Path) -> str:
    """macOS stores accents in folder names as separate characters."""
    return unicodedata.normalize("NFC", _top(file, folder).name)


def _named_as_folders(listed: Labelled, folder: Path) -> Labelled:
    """Where a list only numbers the class folders, their names are kept."""
    pairs = {(entry.labels, _class_of(entry.file, folder)) for part in listed.values() for entry in part}
    numbered = all(len(labels) == 1 and labels[0].isdigit() for labels, _ in pairs)
    if not numbered or not len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())):
        return listed
    return {
        split: [entry._replace(labels=(_class_of(entry.file, folder),)) for entry in part]
        for split, part in listed.items()
    }
