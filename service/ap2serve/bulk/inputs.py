"""The files that a command names, one at a time, so that millions take no more memory than a few."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import click

from ap2serve.errors import DataError
from ap2serve.images.folders import walk_images
from ap2serve.images.formats import EXTENSIONS
from ap2serve.text_files import codec_name

# Pictures that cannot be read are listed too, so that each gets a row that says so.
_UNREAD = (
    "jp2 j2k j2c jpf jpx jxl jxr wdp pbm pgm ppm pnm pfm tga pcx ico psd xcf svg exr hdr dds qoi sgi ras "
    "dcm dicom fits fit svs ndpi czi nd2 dng cr2 cr3 crw nef nrw arw orf raf rw2 pef srw raw"
)
PICTURES = EXTENSIONS | {f".{suffix}" for suffix in _UNREAD.split()}

_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+://")


def is_remote(path: str) -> bool:
    return bool(_ADDRESS.match(path))


def is_absolute(path: str) -> bool:
    return is_remote(path) or os.path.isabs(path)  # noqa: PTH117


def absolute(path: str) -> str:
    """Without following links: two links to one picture are two entries of an archive."""
    return path if is_remote(path) else os.path.abspath(path)  # noqa: PTH100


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
