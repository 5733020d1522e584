"""The text of a user's file, and the rows of a CSV file with their line numbers."""

import codecs
import csv
import io
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ap2serve.errors import DataError, OptionError

DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # which also refuses codecs that are not for text
    except LookupError:
        raise OptionError(f"There is no encoding {encoding!r}. Use a name such as cp1251 or cp932.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def read_text(path: Path, encoding: str | None = None) -> str:
    """UTF-8, UTF-16 or the one that is named: a few short names cannot tell the older encodings apart."""
    offered = ["utf-8", "utf-16", *([codec_name(encoding)] if encoding else [])]
    try:
        text = charset_normalizer.from_path(path, cp_isolation=offered, threshold=1).best()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    if text is None:
        raise DataError(
            f"{path} is not text in {' or '.join(offered)}. Save it as CSV or text in UTF-8, or name its "
            "encoding: --encoding cp1252 for Excel's Western CSV, cp1251 for Cyrillic, cp932 for Shift-JIS."
        )
    return str(text)


def csv_rows(text: str, delimiter: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from error
    return [row for row in rows if any(row.cells)]
