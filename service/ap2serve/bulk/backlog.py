"""The files that have no row yet, each once. They are kept in a temporary database, so memory stays flat."""

import os
import sqlite3
from collections.abc import Iterable, Iterator

from ap2serve.bulk.output import SCORED, Output
from ap2serve.bulk.paths import absolute, is_absolute
from ap2serve.bulk.rows import File
from ap2serve.text import encodable


class Backlog:
    def __init__(self, paths: Iterable[str]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE files (key TEXT UNIQUE, name TEXT, path BLOB)")
        self._database.executemany(
            "INSERT OR IGNORE INTO files VALUES (?, ?, ?)",
            ((identity(path), encodable(path), os.fsencode(path)) for path in paths),
        )

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM files").fetchone()[0])

    def __contains__(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM files WHERE key = ?", (identity(name),)).fetchone())

    def __iter__(self) -> Iterator[File]:
        for name, path in self._database.execute("SELECT name, path FROM files ORDER BY rowid"):
            yield name, os.fsdecode(path)

    def resume(self, output: Output) -> None:
        """Drops what is scored. A file that was unreadable gets another try: it may have been mended."""
        output.check_working_folder(has_relative_names=any(not is_absolute(path) for _, path in self))
        for rows in output.batches(["name"], SCORED):
            keys = [(identity(name),) for name in rows["name"].to_pylist()]
            self._database.executemany("DELETE FROM files WHERE key = ?", keys)
        # Ray knows the files that it has scored by name, so they keep the spelling that they had.
        spellings = ((name, identity(name)) for name in output.names_on_ray())
        self._database.executemany("UPDATE files SET name = ? WHERE key = ?", spellings)
        output.forget_unreadable(self.__contains__)
        output.add_new_columns()

    def close(self) -> None:
        self._database.close()


def identity(path: str, folder: str = "") -> str:
    """Files are told apart by absolute path, so `photos`, `./photos/` and `$PWD/photos` are the same job."""
    return encodable(absolute(path if is_absolute(path) else os.path.join(folder, path)))  # noqa: PTH118
