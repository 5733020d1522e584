"""`ap2 predict` with a regression model: it writes the table again, with the answers beside each row."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.staging import check_replaceable, replace_own
from ap2serve.errors import DataError, ImageError, OptionError
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.tables.cells import Fault
from ap2serve.tables.table import CsvTable, ParsedRows
from ap2serve.writers import Lines, csv_text, json_text, table_text

_BATCH = 1024


def predict_table(
    model: Model,
    options: Options,
    paths: Sequence[str],
    form: str | None,
    out: str | None,
    encoding: str | None,
) -> None:
    """A row that cannot be scored keeps its place and gets an `error`. The run then ends with all of them."""
    if len(paths) != 1:
        raise OptionError(f"{model.name} is a regression model. Name one CSV file of its rows.")
    if out and (Path(out).suffix.lower() != ".csv" or "://" in out):
        raise OptionError("For a regression, --out takes a local file whose name ends in .csv.")
    inputs = model.manifest.inputs
    table = CsvTable(Path(paths[0]), [column.name for column in inputs], encoding)
    reading = table.read(inputs)
    if any(fault.row is None for fault in reading.faults):
        table.refuse(reading.faults)
    lines = _lines(model, options, table, reading)
    if form == "json":
        headings = next(lines)
        about = {"model": model.name, "version": str(model.version), "options": options.used()}
        text = json_text(about, "rows", (dict(zip(headings, line, strict=True)) for line in lines))
    elif form == "table":
        text = table_text(lines)
    else:  # with the delimiter and the decimal mark that came in, so that the same spreadsheet opens it
        text = csv_text(lines, table.delimiter, reading.notation.decimal or ",")
    if out:
        _save(Path(out).expanduser(), table, text)
    else:
        sys.stdout.writelines(text)
    table.refuse(reading.faults, "Those rows have an error in place of an answer. All others were scored.")


def _lines(model: Model, options: Options, table: CsvTable, reading: ParsedRows) -> Lines:
    names = [column.name for column in model.manifest.inputs]
    errors = dict.fromkeys(reading.totals, "This is a total of other rows.")
    for fault in reading.faults:
        errors[fault.row or 0] = f"{errors.get(fault.row or 0, '')} {fault.worded()}".strip()
    fields = list(_answers(model, options, model.task.made_up_inputs(1)))
    width = max(len(row.cells) for row in (table.header, *table.rows))
    own = [table.header.cell(index) for index in range(width)]
    yield _distinct([*own, *fields, "filled", "error"])
    for start in range(0, len(table.rows), _BATCH):
        batch = range(start, min(start + _BATCH, len(table.rows)))
        scored = _score(model, options, reading, batch, errors)
        for row in batch:
            empty = np.flatnonzero(np.isnan(reading.codes[row])) if row in scored else ()
            answers = scored.get(row, [None] * len(fields))
            filled = ", ".join(names[index] for index in empty)
            yield [*map(table.rows[row].cell, range(width)), *answers, filled or None, errors.get(row)]


def _score(
    model: Model, options: Options, reading: ParsedRows, batch: range, errors: dict[int, str]
) -> dict[int, list[Any]]:
    while sound := [row for row in batch if row not in errors]:
        try:
            found = _answers(model, options, reading.codes[sound])
            return dict(zip(sound, np.stack(list(found.values()), 1).tolist(), strict=True))
        except ImageError as error:  # one row overflows
            row = sound[error.index or 0]
            errors[row] = str(error)
            reading.faults.append(Fault(row, None, str(error).removesuffix(".")))
    return {}


def _answers(model: Model, options: Options, codes: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """By heading, such as `price:mean`, or `price:mean:ap1` for a compared method."""
    found: dict[str, NDArray[Any]] = {}
    for method, columns in model.answer(codes.astype(np.float32), options).columns.items():
        fields = {field: values for field, values in columns.items() if field != "interval"}
        if "interval" in columns:
            fields["low"], fields["high"] = np.moveaxis(columns["interval"], 2, 0)
        suffix = "" if method == options.method else f":{method}"
        for index, target in enumerate(model.task.output_names):
            found |= {f"{target}:{field}{suffix}": values[:, index] for field, values in fields.items()}
    return found


def _distinct(headings: Sequence[str]) -> list[str]:
    """So that no column hides another, in JSON or in a data frame."""
    taken: dict[str, None] = {}
    for heading in headings:
        while heading in taken:
            heading += "_"
        taken[heading] = None
    return list(taken)


def _save(out: Path, table: CsvTable, text: Iterator[str]) -> None:
    if out.exists() and out.samefile(table.path):
        raise OptionError(f"--out would replace {table.path}, which is being read. Give it another name.")
    try:
        check_replaceable(out)
        replace_own(out, "".join(text).encode("utf-8-sig"))  # Excel needs the byte order mark
    except OSError as error:
        raise DataError(f"{out} cannot be written: {error.strerror}.") from error
