"""Files to rows: the fields of a prediction, and `error` and `code` for a file that has none."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pyarrow as pa

from ap2serve.bulk.paths import is_remote
from ap2serve.bulk.storage import Location
from ap2serve.errors import Ap2Error
from ap2serve.inference.files import Deferred, read_batches
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.tasks.replies import Estimate, reply_fields

File = tuple[str, str]  # the name that its row gets, and where it is

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float32(), bool: pa.bool_()}
_DOWNLOADS_AT_ONCE = 16
# Tiny pictures go in larger batches, since Python's work for each batch would otherwise rival the model's.
_TINY_VALUES, _TINY_BATCH = 3 * 64 * 64, 128
_TURN_S = 0.05  # longer than a batch of small files takes to read


def row_schema(options: Options) -> pa.Schema:
    fields = [(name, _arrow_type(field.annotation)) for name, field in Estimate.model_fields.items()]
    fields = [field for field in fields if field[0] not in ("id", "audit")]  # an archive has no store
    compared = [(method, pa.struct(fields)) for method in options.compare]
    comparisons = [("comparisons", pa.struct(compared))] if compared else []  # Parquet has no empty struct
    return pa.schema([*fields, *comparisons, ("error", pa.string()), ("code", pa.string())])


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return _arrow_type(next(kind for kind in arguments if kind is not NoneType))
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    return _SCALARS[type(arguments[0]) if origin is Literal else annotation]


class Scorer:
    """Gives one row for each file. Safe to share between threads."""

    def __init__(self, model: Model, options: Options, max_megapixels: float) -> None:
        self._model, self._options, self._max_megapixels = model, options, max_megapixels
        self._schema = row_schema(options)
        tiny = math.prod(model.task.input_shape) <= _TINY_VALUES
        self.batch_size = max(model.runtime.device.batch_size, _TINY_BATCH * tiny)
        self._reading = threading.Lock()

    def __call__(self, files: Sequence[File]) -> pa.Table:
        rows: list[dict[str, Any]] = []

        def unreadable(name: str, error: Ap2Error) -> None:
            rows.append({"name": name, "error": str(error), "code": error.code})

        model, options = self._model, self._options
        preprocessing, limit = model.manifest.preprocessing, self._max_megapixels
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
            sources = _sources(files, downloads)
            with self._turn_to_read():
                batches = list(read_batches(sources, preprocessing, limit, unreadable, self.batch_size))
        for batch in batches:
            answers = model.answer(batch.pixels, options).reviewed(batch.review_reasons)
            rows += reply_fields(model, batch.names, answers, options)["predictions"]
        return pa.Table.from_pylist(rows, self._schema)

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
