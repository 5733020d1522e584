"""Recognises what `--data` points to, and says what it holds."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.review import location
from ap2serve.text import counted
from ap2zoo.data import cifar, groups
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.entries import Entry, Listing, assembled, in_order
from ap2zoo.data.idx import read_idx
from ap2zoo.data.images import Images
from ap2zoo.data.label_files import read_label_file
from ap2zoo.data.layouts import read_folder
from ap2zoo.data.options import DataOptions
from ap2zoo.data.packed import unpacked
from ap2zoo.data.published import PUBLISHED, fetch
from ap2zoo.data.store import with_store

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
    stores = list(filter(location.is_store, sources))
    groups.check_options(options, bool(stores))
    if multilabel and stores:
        raise DataError("A store has one label for each image, so it is no data for a multi-label model.")
    listings = [_open_files(source, options, multilabel) for source in sources if source not in stores]
    for store in stores:
        listings = with_store(listings, store, options)
    groups.check_declared(listings, options)
    if len({entry.labels is None for listing in listings for entry in listing.entries}) > 1:
        raise DataError("One --data has labels and another has none. Leave one out.")
    data = assembled(listings, options.spellings, multilabel)
    parts = {
        "train" if data.main_is_training else "all": data.main,
        "validation": data.validation,
        "test": data.test,
    }
    lines = [f"  {name}: {_described(images)}" for name, images in parts.items() if images]
    if picked := sum(data.main.picked or ()):
        lines.append(f"  Of those, {picked} are no fair sample of today's traffic, so they can only train.")
    log.info("%s", "\n".join([f"Read {named(sources)}", *lines]))
    return data


def named(sources: Sequence[str]) -> str:
    """With no password."""
    return " and ".join(map(location.shown, sources))


def only_table(sources: Sequence[str]) -> str:
    if len(sources) > 1 or location.is_store(sources[0]):
        raise DataError("A regression takes one CSV table as --data.")
    return sources[0]


def _open_files(source: str, options: DataOptions, multilabel: bool) -> Listing:
    path = Path(source).expanduser()
    if not path.exists():
        if source not in PUBLISHED:
            raise DataError(f"{source} is no file or folder, and none of {', '.join(PUBLISHED)}.")
        path = fetch(source)
    path = unpacked(path, options)
    if batches := cifar.find_cifar(path):
        return Listing(source, cifar.read_cifar(unpacked(batches, options)), cifar.CLASSES)
    classes = PUBLISHED[path.name].classes if path.name in PUBLISHED else ()
    if entries := read_idx(path, classes):
        return Listing(source, entries, classes)
    entries = _usable((read_label_file if path.is_file() else read_folder)(path, options, multilabel))
    if options.group_pattern is not None and options.group_column is None:
        folder = Path(options.image_folder or (path.parent if path.is_file() else path)).expanduser()
        paths = [os.path.relpath(entry.source, folder).replace(os.sep, "/") for entry in entries]
        entries = groups.captured(entries, paths, options.group_pattern)
    return Listing(source, entries)


def _usable(entries: list[Entry]) -> list[Entry]:
    """Those with labels, if there are any. Competitions hand out their test images without."""
    if not (labelled := [entry for entry in entries if entry.labels is not None]):
        return entries
    for split, count in Counter(entry.split for entry in entries if entry.labels is None).items():
        log.warning("Not used, for having no labels: %s of the %s split.", counted(count, "image"), split)
    _check_classes_have_files(labelled)
    return labelled


def _check_classes_have_files(entries: list[Entry]) -> None:
    """A spreadsheet's row of totals would otherwise add a class."""
    present: set[str] = set()
    for file, labels, *_ in entries:
        if labels and not present.issuperset(labels) and os.path.isfile(file):  # noqa: PTH113 (never raises)
            present.update(labels)
    for file, labels, *_ in entries:
        if labels and present and (lost := set(labels) - present):
            raise DataError(
                f"No image labelled {min(lost)!r} exists, such as {file}. Correct or remove their rows."
            )


def _described(images: Images) -> str:
    if images.labels is None:
        return f"{counted(len(images), 'image')} with no labels"
    counts = images.counts()
    classes = in_order(counts)
    shown = ", ".join(f"{name} ({counts[name]})" for name in classes[:_CLASSES_SHOWN])
    if rest := [counts[name] for name in classes[_CLASSES_SHOWN:]]:
        shown += f", and {len(rest)} more with {min(rest)} to {max(rest)} each"
    return f"{counted(len(images), 'image')} in {counted(len(classes), 'class', 'classes')}: {shown}"
