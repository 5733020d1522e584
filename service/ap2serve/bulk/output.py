"""A job's folder of Parquet parts. A part appears whole or not at all, so the parts alone say what is done."""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import ValidationError

from ap2serve.bulk.job import Job
from ap2serve.bulk.paths import is_remote
from ap2serve.bulk.rows import row_schema
from ap2serve.bulk.storage import Location
from ap2serve.bundle.image_manifest import ImageManifest
from ap2serve.bundle.staging import is_draft
from ap2serve.errors import DataError
from ap2serve.inference.options import Options
from ap2serve.promises.decisions import ACCEPT, REVIEW

JOB, _WORKING_FOLDER = "_job.json", "_working-folder"
# Unreadable files have parts of their own, so that trying them again rewrites little.
SCORED, UNREADABLE = "part-", "unreadable-"
STAMPS = "_stamps-"  # the files' sizes and times, with no ending, so that `*.parquet` gives rows alone
_PART = re.compile(rf"({SCORED}|{UNREADABLE})[0-9a-f_-]+\.parquet|{STAMPS}\d+")
_ROWS_AT_ONCE = 1024
# A part is written after a tenth of the time so far, within these limits. That is what a kill can lose.
_PART_S = (1.0, 60.0)
_PART_BYTES, _PART_ROWS = 64 << 20, 8192


class Output:
    def __init__(self, folder: Location, job: Job) -> None:
        self.folder, self.job = folder, job

    def parts(self, kinds: str | tuple[str, ...] = (SCORED, UNREADABLE)) -> list[Location]:
        names = (name for name, size in self.folder.sizes().items() if size and _PART.fullmatch(name))
        return [self.folder / name for name in names if name.startswith(kinds)]

    def batches(
        self, columns: list[str] | None = None, kinds: str | tuple[str, ...] = (SCORED, UNREADABLE)
    ) -> Iterator[pa.RecordBatch]:
        for part in self.parts(kinds):
            with _opened(part) as file:
                yield from file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)

    def extend(self, tables: Iterable[pa.Table], advance: Callable[[int], object]) -> None:
        """Gathers the rows into parts as they come. Whatever stops it, those that have come are written."""
        held: list[pa.Table] = []
        size, began = 0, time.monotonic()
        written = began
        try:
            for table in tables:
                held.append(table)
                advance(len(table))
                size, now = size + table.nbytes, time.monotonic()
                is_full = sum(map(len, held)) >= _PART_ROWS or size >= _PART_BYTES
                if is_full or now - written >= min(max((now - began) / 10, _PART_S[0]), _PART_S[1]):
                    # Emptied first, so that an interruption cannot write the rows twice.
                    part, held, size, written = held, [], 0, now
                    self.add(pa.concat_tables(part))
        finally:
            if held:
                self.add(pa.concat_tables(held))

    def add(self, rows: pa.Table) -> None:
        """Parts are read in the order of their names, which is the order of time."""
        label = time.time_ns()
        scored = pc.is_null(rows["error"])
        for kind, chosen in ((SCORED, rows.filter(scored)), (UNREADABLE, rows.filter(pc.invert(scored)))):
            if len(chosen):
                _write(chosen, self.folder / f"{kind}{label}.parquet")

    def add_stamps(self, stamps: pa.Table) -> None:
        _write(stamps, self.folder / f"{STAMPS}{time.time_ns()}")

    def working_folder(self) -> str:
        """What the rows' names are relative to. Empty if none is."""
        note = self.folder / _WORKING_FOLDER
        return os.fsdecode(note.read()) if note.exists() else ""

    def check_working_folder(self, *, has_relative_names: bool) -> None:
        """Relative names mean other files in another folder, so the first run that has any notes its own."""
        note, here, there = self.folder / _WORKING_FOLDER, str(Path.cwd()), self.working_folder()
        if there and there != here:
            raise DataError(
                f"The names in {self.folder} are relative to {there}. Run this there, or choose "
                f"another --out. If that folder has moved here, delete {note}."
            )
        if has_relative_names and not there:
            note.write([os.fsencode(here)])

    def add_new_columns(self) -> None:
        """Readers take the first part's columns, so earlier parts get nulls for fields that were added since."""
        empty = row_schema(self.job.parsed_options).empty_table()
        for part in self.parts():
            with _opened(part) as file:
                names = set(file.schema_arrow.names)
            if not names.issuperset(empty.column_names):
                _write(pa.concat_tables([empty, _read(part)], promote_options="permissive"), part)

    def adopt_ray_rows(self) -> None:
        """Release 0.2.0 kept a Ray job's rows aside until its end. A kill may have torn a file or left rows twice."""
        if files := (aside := self.folder / "_ray-rows").sizes():
            done = {name for rows in self.batches(["name"]) for name in rows["name"].to_pylist()}
            for file in files:
                try:
                    rows = _read(aside / file)
                except DataError:  # its images are scored again
                    continue
                names = rows["name"].to_pylist()
                self.add(rows.filter([name not in done for name in names]))
                done.update(names)
        for name in ("_ray-rows", "_ray-checkpoints", "_ray-finished"):
            (self.folder / name).delete()

    def forget(self, kind: str, is_retried: Callable[[str], bool]) -> None:
        for part in self.parts(kind):
            rows = _read(part)
            kept = rows.filter([not is_retried(name) for name in rows["name"].to_pylist()])
            if not len(kept):
                part.delete()
            elif len(kept) < len(rows):
                _write(kept, part)

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for rows in self.batches(["decision", "unfamiliar", "review_reason", "error"]):
            decisions = rows["decision"].to_pylist()
            counts.update(
                images=len(rows),
                accepted=decisions.count(ACCEPT),
                review=decisions.count(REVIEW),
                unfamiliar=rows["unfamiliar"].true_count,
                flagged=len(rows) - rows["review_reason"].null_count,
                unreadable=len(rows) - rows["error"].null_count,
            )
        return counts


def folder_for(out: str) -> Location:
    """Parquet is the folder itself. CSV and JSON Lines are single files, made from a folder beside them."""
    out = out.rstrip("/")
    return Location(out if out.lower().endswith(".parquet") else f"{out}.parts")


def stored_job(folder: Location) -> Job | None:
    if not (folder.is_folder() and (folder / JOB).exists()):
        return None
    try:
        return Job.model_validate_json((folder / JOB).read())
    except ValidationError as error:
        raise DataError(f"{folder / JOB} is damaged. Delete {folder}, or choose another --out.") from error


@contextmanager
def open_output(out: str, manifest: ImageManifest, options: Options) -> Iterator[Output]:
    """Begins or resumes a job, and holds it for this process alone. Nothing that is not ours is written over."""
    folder = folder_for(out)
    if stored_job(folder) is None:
        for place in (Location(out), folder):
            if place.exists() and (not place.is_folder() or _visible(place)):
                raise DataError(f"{place} exists, and is no job that can be resumed. Choose another --out.")
        folder.system.create_dir(folder.path)
    with _locked(folder):
        if job := stored_job(folder):
            job.check_resumed_by(manifest, options, out)
        else:
            job = Job.of(manifest, options.seeded())
            (folder / JOB).write([job.model_dump_json(indent=2).encode()])
        for name, size in folder.sizes().items():
            # Azure shows an empty object while it is uploaded, which a kill leaves behind.
            if is_draft(name) or (size == 0 and _PART.fullmatch(name)):
                (folder / name).delete()
        (output := Output(folder, job)).adopt_ray_rows()
        yield output


def _read(part: Location) -> pa.Table:
    with _opened(part) as file:
        return file.read(use_threads=False)


def _visible(folder: Location) -> bool:
    return any(not name.startswith(".") for name in folder.sizes())


def _write(rows: pa.Table, part: Location) -> None:
    pq.write_table(rows, file := pa.BufferOutputStream(), use_dictionary=["method", "label", "decision"])
    part.write([file.getvalue().to_pybytes()])


@contextmanager
def _opened(part: Location) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(part.path, filesystem=part.system) as file:
            yield file
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{part} is damaged. Delete it, and `ap2 predict` scores its images again."
        ) from error


@contextmanager
def _locked(folder: Location) -> Iterator[None]:
    """The lock dies with its process. Object storage has none."""
    with ExitStack() as stack:
        if not is_remote(folder.address) and sys.platform != "win32":
            import fcntl

            lock = stack.enter_context(Path(folder.path, ".lock").open("a"))
            with suppress(OSError):  # this file system has no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise DataError(f"Another run is writing {folder}. Let it finish, or stop it.") from None
        yield
