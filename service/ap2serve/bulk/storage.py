"""Files and folders on a disk or in object storage, through pyarrow's file systems."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from ap2serve.bulk.inputs import absolute, is_remote
from ap2serve.errors import DataError, ImageError
from ap2serve.images.folders import is_stray
from ap2serve.images.formats import EXTENSIONS

UNFINISHED = ".unfinished-"  # Parquet's readers pass over names that begin with a dot or an underscore


@dataclass(frozen=True)
class Place:
    """A path, or an address such as `s3://bucket/key`, whose key is taken letter for letter."""

    address: str

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "Place":
        return Place(f"{self.address.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.address.rstrip("/").rpartition("/")[2]

    @property
    def system(self) -> FileSystem:
        return self._located()[0]

    @property
    def path(self) -> str:
        return self._located()[1]

    def exists(self) -> bool:
        return bool(self.system.get_file_info(self.path).type != FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.system.get_file_info(self.path).type == FileType.Directory)

    def children(self) -> list["Place"]:
        found = self.system.get_file_info(FileSelector(self.path, allow_not_found=True))
        return [self / name for name in sorted(entry.base_name for entry in found)]

    def images(self) -> Iterator[str]:
        """Itself, or the objects under it that are named like pictures."""
        if not self.is_folder():
            yield self.address
            return
        entries: list[FileInfo] = self.system.get_file_info(FileSelector(self.path, recursive=True))
        for key in sorted(entry.path[len(self.path) :].lstrip("/") for entry in entries if entry.is_file):
            hidden = any(is_stray(Path(step)) for step in key.split("/"))
            if PurePosixPath(key).suffix.lower() in EXTENSIONS and not hidden:
                yield (self / key).address

    def read(self) -> bytes:
        with self.system.open_input_stream(self.path, compression=None) as file:
            return bytes(file.read())

    def read_image(self) -> bytes:
        """Only a fault of this one object is the picture's. A store that is down must stop the job."""
        try:
            return self.read()
        except FileNotFoundError as error:
            raise ImageError(f"{self} cannot be read: there is no such object.") from error
        except OSError as error:
            if isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error):
                raise ImageError(f"{self} cannot be read: access is denied.") from error
            raise

    @contextmanager
    def writing(self, drafts: "Place | None" = None) -> Iterator[pa.NativeFile]:
        """The file appears whole or not at all. Until then it lies in `drafts`, or else in its own folder."""
        folder = drafts.path if drafts else self.path.rpartition("/")[0]
        draft = f"{folder}/{UNFINISHED}{uuid.uuid4().hex}"
        try:
            with self.system.open_output_stream(draft, compression=None) as file:
                yield file
            if not is_remote(self.address):
                with Path(draft).open("r+b") as written:
                    os.fsync(written.fileno())
            self.system.move(draft, self.path)
        except BaseException:
            with suppress(OSError):
                self.system.delete_file(draft)
            raise

    def delete(self) -> None:
        if self.is_folder():
            self.system.delete_dir(self.path)
        elif self.exists():
            self.system.delete_file(self.path)

    def _located(self) -> tuple[FileSystem, str]:
        if not is_remote(self.address):
            return LocalFileSystem(), Path(absolute(self.address)).as_posix()
        scheme, _, rest = self.address.partition("://")
        bucket, _, key = rest.partition("/")
        system, root = _file_system(f"{scheme}://{bucket}/")
        return system, f"{root.rstrip('/')}/{key}".rstrip("/")


@cache
def _file_system(root: str) -> tuple[FileSystem, str]:
    try:
        system, path = FileSystem.from_uri(root)
    except (pa.ArrowException, ImportError, ValueError) as error:
        raise DataError(
            f"{root} cannot be opened ({error}). Use a path, s3://, gs://, abfs://, hdfs:// or fsspec+PROTOCOL://."
        ) from error
    return system, path
