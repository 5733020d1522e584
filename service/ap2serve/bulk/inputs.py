"""The files that a command names, one at a time, so that millions take no more memory than a few."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import click

from ap2serve.bulk.paths import PICTURES, is_remote
from ap2serve.errors import DataError
from ap2serve.images.folders import walk_images
from ap2serve.text_files import codec_name


def input_files(paths: Iterable[str], listed: Iterable[str], *, remote: bool) -> Iterator[str]:
    """Folders give their pictures. In a list, a remote folder must end in `/`, which saves a request a line."""
    for path, is_listed in chain(((path, False) for path in paths), ((path, True) for path in listed)):
        if not is_remote(path):
            is_folder = os.path.isdir(path)  # noqa: PTH112  (`is_dir` raises on a name that is too long)
            yield from map(str, walk_images(Path(path), PICTURES) if is_folder else [Path(path)])
        elif not remote:
            raise DataError(f"{path} is an address, and those are read only with --out.")
        elif is_listed and not path.endswith("/"):
            yield path
        else:
            from ap2serve.bulk.storage import Location  # needs pyarrow, which local files do not

            yield from Location(path).images()


def listed_paths(listing: str, encoding: str | None = None) -> Iterator[str]:
    """One path a line, from a file or, for `-`, from standard input."""
    codec = codec_name(encoding or "utf-8")
    try:
        with click.open_file(listing, encoding=codec, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise DataError(
                        f"{listing}, line {number} holds a NUL, as UTF-16 and `find -print0` write. "
                        "Give one path a line, in UTF-8 or with --encoding utf-16."
                    )
                exact = line.rstrip("\r\n").removeprefix("\ufeff")  # lists joined end to end repeat the mark
                tidy = exact.strip().removeprefix('"').removesuffix('"')  # Explorer's "Copy as path" quotes
                if tidy:
                    yield exact if tidy != exact and os.path.lexists(exact) else tidy
    except OSError as error:
        raise DataError(f"The list {listing} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(
            f"The list {listing} is not in {codec}. Name its encoding with --encoding."
        ) from error
