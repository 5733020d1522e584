"""Recognises what `--data` points to, and says what it holds."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ap2serve.errors import DataError
from ap2serve.review import location
from ap2serve.text import counted
from ap2zoo.data import cifar, groups
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.idx import read_idx
from ap2zoo.data.images import Images, joined
from ap2zoo.data.label_files import LabelledFile, read_label_file
from ap2zoo.data.label_names import usual_spellings
from ap2zoo.data.layouts import FolderReader, Labelled, Unlabelled, by_split
from ap2zoo.data.options import DataOptions
from ap2zoo.data.packed import unpacked
from ap2zoo.data.published import PUBLISHED, fetch
from ap2zoo.data.store import read_store

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 20
_NO_OPTIONS = DataOptions()


def open_data(
    sources: str | Path | Sequence[str], options: DataOptions = _NO_OPTIONS, *, multilabel: bool = False
) -> DataSet:
    """Each source is a published name, a label file, a folder, an archive or a store, as docs/data.md lists them.

    With `multilabel`, each image's label is a tuple of names. Without it, an image with several is an error.
    """
    sources = [str(sources)] if isinstance(sources, str | Path) else sources
    groups.check_options(options, any(map(location.is_store, sources)))
    sets = [_open_files(source, options, multilabel) for source in sources if not location.is_store(source)]
    declared = {any(part and part.groups for part in (one.main, one.validation, one.test)) for one in sets}
    if len(declared) > 1:
        raise DataError(
            "One --data declares its items and another does not, so an item could both train and certify. "
            "Give each a label file with a column `group`, or name the items in the paths and give --group-pattern."
        )
    if multilabel and len(sets) < len(sources):
        raise DataError("A store has one label for each image, so it is no data for a multi-label model.")
    stores = [read_store(source, options, any(declared)) for source in sources if location.is_store(source)]
    data = _with_vocabulary(_joined(sets, stores, options) if stores or sets[1:] else sets[0], multilabel)
    parts = {
        "train" if data.main_is_training else "all": data.main,
        "validation": data.validation,
        "test": data.test,
    }
    lines = [f"  {name}: {_described(images)}" for name, images in parts.items() if images]
    if picked := sum(data.main.picked or ()):
        lines.append(
            f"  Of those, {picked} were doubtful or came before a broken promise, so they can only train."
        )
    log.info("%s", "\n".join([f"Read {named(sources)}", *lines]))
    return data


def named(sources: Sequence[str]) -> str:
    """With no password."""
    return " and ".join(map(location.shown, sources))


def only_table(sources: Sequence[str]) -> str:
    if len(sources) > 1 or location.is_store(sources[0]):
        raise DataError("A regression takes one CSV table as --data.")
    return sources[0]


def _joined(sets: list[DataSet], stores: list[tuple[Images, bool]], options: DataOptions) -> DataSet:
    """Split by split. Where there is a validation split, it gets the fair images of the stores."""
    mains, validations, tests = (
        [getattr(one, split) for one in sets] for split in ("main", "validation", "test")
    )
    is_split = any(one.main_is_training for one in sets)
    if any(broken for _, broken in stores):  # the other photos no longer show what the traffic is like
        mains = [replace(part, picked=[True] * len(part)) for part in mains + validations if part]
        validations, tests, is_split = [], [], False
    for images, _ in stores:
        apart = ~np.array(images.picked) & any(validations)
        mains.append(images.take(np.flatnonzero(~apart)))
        validations.append(images.take(np.flatnonzero(apart)))
    present = [part for part in mains + validations + tests if part]
    if len({part.labels is None for part in present}) > 1:
        raise DataError("One --data has labels and another has none. Leave one out.")
    spelling = usual_spellings([part.counts() for part in present], options.spellings)
    main, validation, test = (
        joined([_respelled(part, spelling) for part in parts if part])
        for parts in (mains, validations, tests)
    )
    classes = _classes(main or validation or test)
    classes = next((list(one.classes) for one in sets if set(one.classes) == set(classes)), classes)
    return DataSet(main, classes, validation or None, test or None, is_split)


def _respelled(images: Images, spelling: dict[str, str]) -> Images:
    sets = [tuple(spelling[name] for name in names) for names in images.label_sets()]
    return replace(images, labels=[names[0] if len(names) == 1 else names for names in sets])


def _open_files(source: str, options: DataOptions, multilabel: bool) -> DataSet:
    path = Path(source).expanduser()
    if not path.exists():
        if source not in PUBLISHED:
            raise DataError(f"{source} is no file or folder, and none of {', '.join(PUBLISHED)}.")
        path = fetch(source)
    path = unpacked(path, options)
    folder = Path(options.image_folder or (path.parent if path.is_file() else path)).expanduser()
    return groups.with_groups(_open(path, options, multilabel), folder, options)


def _open(path: Path, options: DataOptions, multilabel: bool) -> DataSet:
    if path.is_file():
        return _assembled(by_split(read_label_file(path, options, multilabel=multilabel)), {}, options)
    if found := cifar.find_cifar(path):
        if found != path:
            return _open(unpacked(found, options), options, multilabel)
        training, testing = cifar.read_cifar(path)
        return DataSet(training, cifar.CLASSES, test=testing, main_is_training=True)
    classes = PUBLISHED[path.name].classes if path.name in PUBLISHED else None
    train, test = (read_idx(path, split, classes) for split in ("train", "t10k"))
    if train:
        return DataSet(train, classes or _classes(train), test=test, main_is_training=True)
    if test:  # named on its own, as a folder `test` can be
        return DataSet(test, classes or _classes(test))
    reader = FolderReader(options, multilabel)
    labelled, unlabelled = reader.read(path)
    if options.label_column and not reader.used_label_file:
        raise DataError(
            f"--label-column is for a label file, and none was read in {path}. Give that file as --data."
        )
    return _assembled(labelled, unlabelled, options)


def _assembled(labelled: Labelled, unlabelled: Unlabelled, options: DataOptions) -> DataSet:
    if None in labelled:  # what no split claims is for training
        claimed = {entry.file for split, part in labelled.items() if split for entry in part}
        unclaimed = [entry for entry in labelled.pop(None) if entry.file not in claimed]
        labelled.setdefault("train" if "train" in labelled else None, []).extend(unclaimed)
    parts = {split: Images(files, None) for split, files in unlabelled.items()}
    if labelled:  # competitions hand out their test images without labels
        for split, images in parts.items():
            held = counted(len(images), "image has", "images have")
            log.warning("The %s split is not used, because its %s no labels.", split, held)
        in_order = (labelled.get(split, ()) for split in (None, "train", "validation", "test"))
        counts = [Counter(name for entry in part for name in entry.labels) for part in in_order]
        spelling = usual_spellings(counts, options.spellings)
        entries = [entry for part in labelled.values() for entry in part]
        _check_classes_have_files(entries)
        items = usual_spellings([Counter(entry.group for entry in entries if entry.group)], "merge")
        parts = {split: _images(part, spelling, items) for split, part in labelled.items()}
    main, validation, test = parts.get("train", parts.get(None)), parts.get("validation"), parts.get("test")
    classes = _classes(main) if main else _classes(validation, test)
    return DataSet(main or Images([], None), classes, validation, test, main_is_training=set(parts) != {None})


def _check_classes_have_files(entries: list[LabelledFile]) -> None:
    """A spreadsheet's row of totals would otherwise add a class."""
    present: set[str] = set()
    for entry in entries:
        if not present.issuperset(entry.labels) and os.path.isfile(entry.file):  # noqa: PTH113 (never raises)
            present.update(entry.labels)
    if present and (lost := next((e for e in entries if not present.issuperset(e.labels)), None)):
        label = min(set(lost.labels) - present)
        raise DataError(
            f"No image labelled {label!r} exists, such as {lost.file}. Correct or remove their rows."
        )


def _images(entries: list[LabelledFile], spelling: dict[str, str], items: dict[str, str]) -> Images:
    sets = [tuple(dict.fromkeys(spelling[name] for name in entry.labels)) for entry in entries]
    labels = [names[0] if len(names) == 1 else names for names in sets]
    declared = [items.get(entry.group or "") for entry in entries]
    return Images([entry.file for entry in entries], labels, declared if any(declared) else None)


def _with_vocabulary(data: DataSet, multilabel: bool) -> DataSet:
    """With several labels, the classes are those of all splits, since a rare one may be missing from any."""
    found = _classes(data.main, data.validation, data.test)

    def told(images: Images) -> Images:
        labels = images.label_sets() if multilabel and images.labels else images.labels
        return replace(images, labels=labels, vocabulary=found)

    validation, test = (told(images) if images else None for images in (data.validation, data.test))
    classes = found if multilabel and not set(found) <= set(data.classes) else data.classes
    return replace(data, main=told(data.main), validation=validation, test=test, classes=classes)


def _classes(*parts: Images | None) -> list[str]:
    """Sorted as people count: 2 comes before 10."""

    def key(name: str) -> tuple[list[int | str], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name

    return sorted({name for images in parts if images for name in images.counts()}, key=key)


def _described(images: Images) -> str:
    if images.labels is None:
        return f"{counted(len(images), 'image')} with no labels"
    counts = images.counts()
    classes = _classes(images)
    shown = ", ".join(f"{name} ({counts[name]})" for name in classes[:_CLASSES_SHOWN])
    if rest := [counts[name] for name in classes[_CLASSES_SHOWN:]]:
        shown += f", and {len(rest)} more with {min(rest)} to {max(rest)} each"
    return f"{counted(len(images), 'image')} in {counted(len(classes), 'class', 'classes')}: {shown}"
