"""Files to rows: the fields of a prediction, and `error` and `code` for a file that has none."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args, get_origin

import pyarrow as pa

from ap2serve.backend.devices import Device
from ap2serve.bulk.paths import is_remote
from ap2serve.bulk.storage import Location
from ap2serve.bundle.files import Bundle
from ap2serve.errors import Ap2Error
from ap2serve.inference.files import Deferred, read_batches
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.tasks.replies import FIELD_TYPES, reply_fields

File = tuple[str, str]  # the name that its row gets, and where it is

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float32(), bool: pa.bool_()}
_DOWNLOADS_AT_ONCE = 16
# Tiny pictures go in larger batches, since Python's work for each batch would otherwise rival the model's.
_TINY_VALUES, _TINY_BATCH = 3 * 64 * 64, 128
_TURN_S = 0.05  # longer than a batch of small files takes to read


def row_schema(options: Options) -> pa.Schema:
    unstored = ("id", "audit")  # an archive has no store
    fields = [(name, _arrow_type(kind)) for name, kind in FIELD_TYPES.items() if name not in unstored]
    compared = [(method, pa.struct(fields)) for method in options.compare]
    comparisons = [("comparisons", pa.struct(compared))] if compared else []  # Parquet has no empty struct
    return pa.schema([*fields, *comparisons, ("error", pa.string()), ("code", pa.string())])


def _arrow_type(kind: Any) -> pa.DataType:
    if get_origin(kind) is list:
        return pa.list_(_SCALARS[get_args(kind)[0]])
    return pa.string() if get_origin(kind) is Literal else _SCALARS[kind]


class Scorer:
    """Gives one row for each file. Each thread reads and scores batches of its own, with one model between them."""

    def __init__(self, bundle: Bundle, device: Device, max_megapixels: float) -> None:
        self._model, self._threads = Model(bundle, replace(device, threads=1), lazy=True), device.threads
        self._max_megapixels, self._reading = max_megapixels, threading.Lock()
        tiny = math.prod(self._model.task.input_shape) <= _TINY_VALUES
        self._batch_size = max(device.batch_size, _TINY_BATCH * tiny)

    def scored(self, backlog: Iterable[File], count: int, options: Options) -> Iterator[pa.Table]:
        """In order. `count` is the number of files."""
        running: deque[Future[pa.Table]] = deque()
        files, pool, schema = iter(backlog), ThreadPoolExecutor(self._threads), row_schema(options)
        try:
            # Batches shrink towards the end, so that a few large photos still occupy every thread.
            while batch := list(islice(files, min(self._batch_size, count // (2 * self._threads - 1) + 1))):
                count -= len(batch)
                running.append(pool.submit(self.rows, batch, options, schema))
                if len(running) > 4 * self._threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def rows(self, files: Sequence[File], options: Options, schema: pa.Schema) -> pa.Table:
        rows: list[dict[str, Any]] = []

        def unreadable(name: str, error: Ap2Error) -> None:
            rows.append({"name": name, "error": str(error), "code": error.code})

        model = self._model
        preprocessing, limit = model.manifest.preprocessing, self._max_megapixels
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
            sources = _sources(files, downloads)
            with self._turn_to_read():
                batches = list(read_batches(sources, preprocessing, limit, unreadable, self._batch_size))
        for batch in batches:
            answers = model.answer(batch.pixels, options).reviewed(batch.review_reasons)
            rows += reply_fields(model, batch.names, answers, options)["predictions"]
        return pa.Table.from_pylist(rows, schema)

    @contextmanager
    def _turn_to_read(self) -> Iterator[None]:
        """Threads that read small files together only fight over the interpreter, so they take turns.

        Large photos decode outside the interpreter, and for those the wait soon ends.
        """
        mine = self._reading.acquire(timeout=_TURN_S)
        try:
            yield
        finally:
            if mine:
                self._reading.release()


def _sources(files: Iterable[File], downloads: ThreadPoolExecutor) -> list[Deferred]:
    return [
        Deferred(
            name,
            downloads.submit(Location(path).read_image).result if is_remote(path) else partial(str, path),
        )
        for name, path in files
    ]
