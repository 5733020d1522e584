"""The labelled images of a review store, as a data set."""

from ap2serve.errors import DataError
from ap2serve.review.location import shown
from ap2serve.text import listed
from ap2zoo.data.groups import captured
from ap2zoo.data.images import Images
from ap2zoo.data.options import DataOptions
from ap2zoo.data.packed import temporary_folder


def read_store(location: str, options: DataOptions, declares_items: bool) -> tuple[Images, bool]:
    """Also says whether a promise was broken. The traffic has then changed, so only later images are fair."""
    from ap2serve.review.store import Store  # only this needs the review extra

    name, folder = shown(location), temporary_folder()
    with Store(location) as store:
        rows = store.labelled()
        if not (models := sorted({row.model for row in rows})):
            raise DataError(f"The store {name} has no labels yet. Give some on the review page.")
        if (model := options.store_model or (len(models) == 1 and models[0])) not in models:
            raise DataError(f"The store {name} has labels for {listed(models)}. Name one with --store-model.")
        rows, broken_at = [row for row in rows if row.model == model], store.broken_at(str(model))
        for row in rows:
            (folder / row.id).write_bytes(store.image(row.id))
    groups = captured(options.group_pattern, [row.name for row in rows]) if options.group_pattern else None
    if (declares_items or options.group_pattern or options.group_column) and not any(groups or ()):
        raise DataError(
            f"No image in {name} declares its item, so one item could both train and certify. Give a --group-pattern "
            f"that finds it in names such as {rows[0].name!r}, and --group-column for a label file's items."
        )
    picked = [not row.fair or row.created <= (broken_at or 0) for row in rows]
    images = Images([folder / row.id for row in rows], [row.label for row in rows], groups, picked=picked)
    return images, broken_at is not None
