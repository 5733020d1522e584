"""Writing files so that they appear whole or not at all, and a killed run leaves nothing for good."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".writing-"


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
                for leftover in folder.glob(f"{_PREFIX}*"):
                    shutil.rmtree(leftover, ignore_errors=True)
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_SH)
        own = folder / f"{_PREFIX}{uuid.uuid4().hex}"
        own.mkdir()
        stack.callback(shutil.rmtree, own, ignore_errors=True)
        yield own


def write_durably(path: Path, content: bytes) -> Path:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return path
