"""The labelled images of a review store, as a data set."""

from ap2serve.errors import DataError
from ap2serve.review.location import shown
from ap2serve.text import listed
from ap2zoo.data.entries import Entry, Listing
from ap2zoo.data.groups import captured
from ap2zoo.data.options import DataOptions
from ap2zoo.data.packed import temporary_folder
from ap2zoo.data.splits import Split


def with_store(others: list[Listing], location: str, options: DataOptions) -> list[Listing]:
    """Where the others have a validation split, it gets the store's fair images.

    After a broken promise the traffic has changed, so only the store's later images are fair.
    """
    from ap2serve.review.store import Store  # only this needs the review extra

    name, folder = shown(location), temporary_folder() / "review"  # reports then name an image by its route
    folder.mkdir()
    with Store(location) as store:
        rows = store.labelled()
        if not (models := sorted({row.model for row in rows if row.label is not None})):
            raise DataError(f"The store {name} has no labels yet. Give some on the review page.")
        if (model := options.store_model or (len(models) == 1 and models[0])) not in models:
            raise DataError(f"The store {name} has labels for {listed(models)}. Name one with --store-model.")
        rows, broken_at = [row for row in rows if row.model == model], store.broken_at(str(model))
        for row in rows:
            (folder / row.id).write_bytes(store.image(row.id))
    if broken_at is not None:
        others = [
            listing._replace(entries=_only_for_training(listing.entries), strays=()) for listing in others
        ]
    validates = any(entry.split == "validation" for listing in others for entry in listing.entries)
    entries = []
    for row in rows:
        fair = row.fair and row.created > (broken_at or 0)
        split: Split | None = "validation" if fair and validates else None
        entries.append(
            Entry(folder / row.id, None if row.label is None else (row.label,), split, picked=not fair)
        )
    if options.group_pattern:
        entries = captured(entries, [row.name for row in rows], options.group_pattern)
    strays = [entry for entry in entries if entry.labels is None and not entry.picked]
    return [*others, Listing(name, [entry for entry in entries if entry.labels], strays=strays)]


def _only_for_training(entries: list[Entry]) -> list[Entry]:
    return [entry._replace(split=None, picked=True) for entry in entries if entry.split != "test"]
