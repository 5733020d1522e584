"""Files and folders on a disk or in object storage, through pyarrow's file systems."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from ap2serve.bulk.paths import PICTURES, absolute, is_remote
from ap2serve.bundle.staging import draft_name
from ap2serve.errors import DataError, ImageError
from ap2serve.images.folders import is_stray

# These show an object's content only once it is whole. They cannot rename: S3 copies, up to 5 GB, and most of
# Azure's accounts refuse.
_OBJECT_STORES = ("s3", "gcs", "abfs")
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Location:
    """A path, or an address such as `s3://bucket/key`, whose key is taken letter for letter."""

    address: str

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.address.rstrip('/')}/{name}")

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

    def sizes(self) -> dict[str, int | None]:
        """Of what this folder holds, in the order of the names. A folder has none."""
        found = self.system.get_file_info(FileSelector(self.path, allow_not_found=True))
        return dict(sorted((entry.base_name, entry.size) for entry in found))

    def images(self) -> Iterator[str]:
        """Itself, or the objects under it that are named like pictures."""
        if not self.is_folder():
            yield self.address
            return
        entries: list[FileInfo] = self.system.get_file_info(FileSelector(self.path, recursive=True))
        for key in sorted(entry.path[len(self.path) :].lstrip("/") for entry in entries if entry.is_file):
            hidden = any(is_stray(Path(step)) for step in key.split("/"))
            if PurePosixPath(key).suffix.lower() in PICTURES and not hidden:
                yield (self / key).address

    def read(self) -> bytes:
        return b"".join(self.chunks())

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

    def chunks(self) -> Iterator[bytes]:
        with self.system.open_input_stream(self.path, compression=None) as file:
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    def write(self, chunks: Iterable[bytes], drafts: "Location | None" = None) -> None:
        """The file appears whole or not at all. On a disk it lies in `drafts` until then, or else beside it."""
        if self.system.type_name in _OBJECT_STORES:
            with tempfile.TemporaryFile() as whole:  # since a stream that fails halfway is stored as it is
                whole.writelines(chunks)
                whole.seek(0)
                with self._stream(self.path) as upload:
                    shutil.copyfileobj(whole, upload, _CHUNK_BYTES)
            return
        draft = f"{drafts.path if drafts else self.path.rpartition('/')[0]}/{draft_name()}"
        with self._stream(draft) as file:
            file.writelines(chunks)
            file.close()
            if not is_remote(self.address):
                with Path(draft).open("r+b") as written:
                    os.fsync(written.fileno())
            self.system.move(draft, self.path)

    @contextmanager
    def _stream(self, path: str) -> Iterator[pa.NativeFile]:
        """If anything fails, what it has written is deleted."""
        file = self.system.open_output_stream(path, compression=None)
        try:
            with file:
                yield file
        except BaseException:
            with suppress(OSError):
                self.system.delete_file(path)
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
        # Azure's root is empty where the container comes after the account.
        return system, (f"{root.rstrip('/')}/{key}" if root else key).rstrip("/")


@cache
def _file_system(root: str) -> tuple[FileSystem, str]:
    try:
        system, path = FileSystem.from_uri(root)
    except (pa.ArrowException, ImportError, ValueError) as error:
        raise DataError(
            f"{root} cannot be opened ({error}). Use a path, s3://, gs://, abfs://, hdfs:// or fsspec+PROTOCOL://."
        ) from error
    return system, path
