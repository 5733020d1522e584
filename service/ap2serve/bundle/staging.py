"""Writing files so that they appear whole or not at all, and never in place of what somebody else wrote."""

import hashlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ap2serve.errors import DataError

_PREFIX = ".writing-"


def draft_name() -> str:
    """Hidden, which Parquet's readers and a server's search for versions respect."""
    return _PREFIX + uuid.uuid4().hex


def is_draft(name: str) -> bool:
    """Only what has such a name may be cleaned up. Stored archives have the second form."""
    return bool(re.fullmatch(r"\.(writing|unfinished)-[0-9a-f]{32}", name))


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder within `folder`. What has not been moved out of it by the end is deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            # Writers share a lock, which dies with its process. Whoever gets it alone finds only leftovers.
            lock = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, lock)
            with suppress(OSError):  # others are writing, or this file system has no such lock
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for leftover in filter(lambda path: is_draft(path.name), folder.glob(f"{_PREFIX}*")):
                    shutil.rmtree(leftover, ignore_errors=True)
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_SH)
        own = folder / draft_name()
        own.mkdir()
        stack.callback(shutil.rmtree, own, ignore_errors=True)
        yield own


def not_ours(name: object) -> DataError:
    return DataError(
        f"{name} has been edited, or was not written by this command. Move it away, or choose another --out."
    )


def check_replaceable(path: Path) -> None:
    """Only an empty file, or one whose checksum `replace_own` has noted. Call it before long work too."""
    if path.is_file() and path.stat().st_size:
        receipt = _receipt(path)
        if not receipt.is_file() or _checksum(path) not in receipt.read_bytes():
            raise not_ours(path)


def replace_own(path: Path, content: bytes) -> None:
    """Writes a file that users may go on to edit."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(content)
        return
    path = path.resolve()
    with staging(path.parent) as staged:
        draft = write_durably(staged / path.name, content)
        check_replaceable(path)
        with _receipt(path).open("ab") as receipt:  # added to, so that a kill leaves the old file known
            receipt.write(_checksum(draft) + b"\n")
        draft.replace(path)


def _receipt(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.ap2")


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def write_durably(path: Path, content: bytes) -> Path:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return path
