"""The files that have no row yet, each once. They are kept in a temporary database, so memory stays flat."""

import os
import sqlite3
from collections.abc import Iterable, Iterator

import pyarrow as pa

from ap2serve.bulk.output import SCORED, STAMPS, UNREADABLE, Output
from ap2serve.bulk.paths import absolute, is_absolute
from ap2serve.bulk.rows import File
from ap2serve.text import encodable

_STAMPS_IN_A_PART = 1 << 16


class Backlog:
    def __init__(self, paths: Iterable[str]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE files (key TEXT UNIQUE, name TEXT, path BLOB, stamp TEXT, noted TEXT)"
        )
        self._database.executemany(
            "INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, NULL)",
            ((identity(path), encodable(path), os.fsencode(path), _stamp(path)) for path in paths),
        )

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM files").fetchone()[0])

    def __contains__(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM files WHERE key = ?", (identity(name),)).fetchone())

    def __iter__(self) -> Iterator[File]:
        for name, path in self._database.execute("SELECT name, path FROM files ORDER BY rowid"):
            yield name, os.fsdecode(path)

    def resume(self, output: Output) -> None:
        """Drops what is scored and unchanged. A file that was unreadable gets another try: it may have been mended."""
        output.check_working_folder(has_relative_names=any(not is_absolute(path) for _, path in self))
        self._forget_edited(output)
        for rows in output.batches(["name"], SCORED):
            keys = [(identity(name),) for name in rows["name"].to_pylist()]
            self._database.executemany("DELETE FROM files WHERE key = ?", keys)
        output.forget(UNREADABLE, self.__contains__)
        output.add_new_columns()

    def _forget_edited(self, output: Output) -> None:
        """A stamp is noted after the old row is gone and before the file is read, so a kill leaves no stale row."""
        run = self._database.execute
        for rows in output.batches(kinds=STAMPS):
            self._database.executemany("UPDATE files SET noted = :stamp WHERE key = :key", rows.to_pylist())
        edited = "SELECT 1 FROM files WHERE stamp != noted"
        if run(edited).fetchone():
            output.forget(SCORED, lambda name: run(f"{edited} AND key = ?", (identity(name),)).fetchone())
        news = run("SELECT key, stamp FROM files WHERE stamp != ifnull(noted, '')")
        while stamps := news.fetchmany(_STAMPS_IN_A_PART):
            output.add_stamps(pa.table(list(zip(*stamps, strict=True)), ["key", "stamp"]))

    def close(self) -> None:
        self._database.close()


def _stamp(path: str) -> str | None:
    """It changes when a local file does. An object in a store has none, since that would cost a request."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return f"{found.st_size} {found.st_mtime_ns}"


def identity(path: str, folder: str = "") -> str:
    """Files are told apart by absolute path, so `photos`, `./photos/` and `$PWD/photos` are the same job."""
    return encodable(absolute(path if is_absolute(path) else os.path.join(folder, path)))  # noqa: PTH118
