"""Files to rows: the fields of a prediction, and `error` and `code` for a file that has none."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pyarrow as pa

from ap2serve.bulk.inputs import is_remote
from ap2serve.bulk.storage import Place
from ap2serve.errors import Ap2Error
from ap2serve.inference.files import Deferred, read_batches
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.tasks.replies import Estimate, reply_fields

File = tuple[str, str]  # the name that its row gets, and where it is

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float32(), bool: pa.bool_()}
_DOWNLOADS_AT_ONCE = 16


def row_schema(options: Options) -> pa.Schema:
    fields = [(name, _arrow_type(field.annotation)) for name, field in Estimate.model_fields.items()]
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
        self.batch_size = model.runtime.device.batch_size

    def __call__(self, files: Sequence[File]) -> pa.Table:
        rows: list[dict[str, Any]] = []

        def unreadable(name: str, error: Ap2Error) -> None:
            rows.append({"name": name, "error": str(error), "code": error.code})

        model, options = self._model, self._options
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
            sources = _sources(files, downloads)
            for batch in read_batches(
                sources, model.manifest.preprocessing, self._max_megapixels, unreadable, self.batch_size
            ):
                answers = model.answer(batch.pixels, options)
                rows += reply_fields(model, batch.names, answers, options)["predictions"]
        return pa.Table.from_pylist(rows, self._schema)


def _sources(files: Iterable[File], downloads: ThreadPoolExecutor) -> list[Deferred]:
    return [
        Deferred(
            name, downloads.submit(Place(path).read_image).result if is_remote(path) else partial(str, path)
        )
        for name, path in files
    ]
