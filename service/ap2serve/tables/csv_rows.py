"""The rows of a CSV file, each with its line number."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from ap2serve.errors import DataError
from ap2serve.tables.text_files import ENCODING_ADVICE, read_text

DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_csv_text(path: Path, encoding: str | None = None) -> str:
    try:
        text = read_text(path, encoding)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    if text is None:
        raise DataError(
            f"{path} is not a text file in a known encoding. Save it as CSV in UTF-8, or {ENCODING_ADVICE}."
        )
    return text


def csv_rows(text: str, delimiter: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from error
    return [row for row in rows if any(row.cells)]
