"""The items that the user declares, such as patients: in a column of the label file, or in the images' paths."""

import re
from collections.abc import Sequence

from ap2serve.errors import DataError, OptionError
from ap2zoo.data.class_matching import composed
from ap2zoo.data.entries import Entry, Listing
from ap2zoo.data.options import DataOptions


def check_options(options: DataOptions, has_store: bool) -> None:
    """A store has no columns, so beside a --group-column the pattern is for the store alone."""
    if options.group_pattern is None:
        return
    if options.group_column is not None and not has_store:
        raise OptionError("Give either --group-column or --group-pattern.")
    try:
        captures = re.compile(options.group_pattern).groups
    except re.error as error:
        raise OptionError(
            f"--group-pattern {options.group_pattern} is no regular expression: {error}."
        ) from error
    if not captures:
        raise OptionError(
            f"--group-pattern {options.group_pattern} captures nothing. "
            r"Put brackets around the part that names the item, as in 'patient(\d+)'."
        )


def captured(entries: Sequence[Entry], paths: Sequence[str], pattern: str) -> list[Entry]:
    """With the items that the pattern finds in their paths."""
    groups = [(match[1] or None) if (match := re.search(pattern, composed(path))) else None for path in paths]
    if not any(groups):
        raise DataError(f"--group-pattern {pattern} matches no path, such as {paths[0]}.")
    return [entry._replace(group=group) for entry, group in zip(entries, groups, strict=True)]


def check_declared(listings: Sequence[Listing], options: DataOptions) -> None:
    """Where an option or one source declares items, all must."""
    lacking = [listing.name for listing in listings if not any(entry.group for entry in listing.entries)]
    if lacking and (options.group_column or options.group_pattern or len(lacking) < len(listings)):
        raise DataError(
            f"No image in {lacking[0]} declares its item, so one item could both train and certify. Give a label "
            f"file with the column {options.group_column or 'group'!r}, or a --group-pattern that finds it in paths."
        )
