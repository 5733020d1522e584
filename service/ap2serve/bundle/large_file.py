"""A bundle's file that is too large to keep in memory beside the sessions that hold its weights."""

import hashlib
import os
import threading
import weakref
from pathlib import Path

from ap2serve.errors import BundleError

LARGE_BYTES = 8_000_000


class LargeFile:
    """Sliced like bytes. It stays open, so it outlives being deleted or replaced; a change in place is refused."""

    def __init__(self, path: Path) -> None:
        self._path, self._file, self._reading = path, path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._state = self._current_state()
        self.checksum = hashlib.file_digest(self._file, "sha256").hexdigest()

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._state[0])
        with self._reading:
            self._file.seek(start)
            content = self._file.read(max(stop - start, 0))
        if self._current_state() != self._state:
            raise BundleError(f"{self._path} has changed since it was opened. Load the model again.")
        return content

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
