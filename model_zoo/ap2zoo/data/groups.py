"""The items that the user declares, such as patients: in a column of the label file, or in the images' paths."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ap2serve.errors import DataError, OptionError
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.images import Images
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


def with_groups(data: DataSet, folder: Path, options: DataOptions) -> DataSet:
    """Applies the pattern to the paths below `folder`. An option that declares no item at all is an error."""
    parts = {name: images for name in ("main", "validation", "test") if (images := getattr(data, name))}
    if options.group_pattern is not None and options.group_column is None:
        paths = {name: _paths(images, folder) for name, images in parts.items()}
        for name, images in parts.items():
            parts[name] = replace(images, groups=captured(options.group_pattern, paths[name]))
        if not any(any(images.groups) for images in parts.values()):
            example = next(iter(paths.values()))[0]
            raise DataError(f"--group-pattern {options.group_pattern} matches no path, such as {example}.")
    elif options.group_column is not None and not any(images.groups for images in parts.values()):
        raise DataError(
            f"No label file gives an image a value in the column {options.group_column!r}. "
            "If the paths name the items, give --group-pattern instead."
        )
    return replace(data, **parts)


def _paths(images: Images, folder: Path) -> list[str]:
    files = [source for source in images.sources if isinstance(source, Path)]
    if not files:
        raise DataError("These images are no files, so --group-pattern has no paths to search.")
    return [
        unicodedata.normalize("NFC", os.path.relpath(file, folder).replace(os.sep, "/")) for file in files
    ]


def captured(pattern: str, paths: Sequence[str]) -> list[str | None]:
    return [(match[1] or None) if (match := re.search(pattern, path)) else None for path in paths]
