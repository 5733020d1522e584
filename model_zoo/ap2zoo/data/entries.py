"""Every reader lists its images as entries, and one step makes a data set of them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ap2zoo.data.data_set import DataSet
from ap2zoo.data.images import Images
from ap2zoo.data.label_names import Names, usual_spellings
from ap2zoo.data.splits import Split


class Entry(NamedTuple):
    """One image. The fields are as in `Images`."""

    source: Any  # a path or an array
    labels: Names | None = None
    split: Split | None = None
    group: str | None = None
    picked: bool = False


class Listing(NamedTuple):
    """What one `--data` holds."""

    name: str
    entries: list[Entry]
    classes: Sequence[str] = ()  # where it has an order of its own
    strays: Sequence[Entry] = ()  # as in `DataSet`


def assembled(listings: Sequence[Listing], spellings: str | None, multilabel: bool) -> DataSet:
    """What no split claims is for training. All have labels, or none has."""
    entries = [entry for listing in listings for entry in listing.entries]
    counts = [
        Counter(name for entry in listing.entries if entry.split == split for name in entry.labels or ())
        for split in (None, "train", "validation", "test")
        for listing in listings
    ]
    spelling = usual_spellings(counts, spellings)
    items = usual_spellings([Counter(entry.group for entry in entries if entry.group)], "merge")
    vocabulary = in_order(spelling.values())

    def images(*splits: Split | None) -> Images:
        part = [entry for entry in entries if entry.split in splits]
        sets = [tuple(dict.fromkeys(spelling[name] for name in entry.labels or ())) for entry in part]
        labels = None if entries[0].labels is None else [own if multilabel else own[0] for own in sets]
        groups, picked = [items.get(entry.group or "") for entry in part], [entry.picked for entry in part]
        return Images(
            [entry.source for entry in part], labels, groups if any(groups) else None, vocabulary, picked
        )

    main, validation, test = images(None, "train"), images("validation"), images("test")
    # With several labels, a rare class may be missing from any split.
    found = in_order(main.counts()) if main and not multilabel else vocabulary
    classes = next((own.classes for own in listings if own.classes and set(found) <= set(own.classes)), found)
    others = [entry for listing in listings for entry in listing.strays]
    strays = Images([entry.source for entry in others], None, [entry.group for entry in others]) or None
    return DataSet(
        main, classes, validation or None, test or None, any(entry.split for entry in entries), strays
    )


def in_order(names: Iterable[str]) -> list[str]:
    """Each once, sorted as people count: 2 comes before 10."""

    def key(name: str) -> tuple[list[int | str], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))], name

    return sorted(set(names), key=key)
