"""A CSV of image paths and labels, as people and spreadsheets save it."""

import logging
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.images.formats import EXTENSIONS
from ap2zoo.data.csv_rows import DELIMITERS, Row, csv_rows, read_csv_text

_PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename"}
_LABEL_HEADINGS = {"label", "labels", "labelname", "class", "classname", "category", "target"}
_LAYOUT = (
    "Each row needs an image's path and its label; with more columns, head those two `path` and `label`."
)


def read_label_csv(path: Path) -> list[tuple[Path, str]]:
    """Each row's file, relative to the CSV's folder, and its label. Files are not opened here."""
    text = read_csv_text(path)
    rows = csv_rows(text, _delimiter(text, path), path)
    first = next((i for i, row in enumerate(rows) if _names_image(row, path.parent)), None)
    if first is None:
        raise DataError(
            f"No row of {path} names an image file beside a label. {_LAYOUT} "
            "To train a regression on a table of numbers, give --target."
        )
    header, path_column, label_column = _columns(rows, first, path)
    entries = []
    for row in rows[first if header is None else header + 1 :]:
        if header is not None and row.cells == rows[header].cells:  # two files joined end to end
            continue
        file, label = row.cell(path_column), row.cell(label_column)
        if not file or not label:
            lacks = f"{file!r} has no label" if file else "there is no path"
            raise DataError(f"{path}, line {row.line}: {lacks}. Fill it in, or remove the row.")
        if "\n" in file + label:
            raise DataError(
                f"{path}, line {row.line}: a cell runs over several lines. Look for an unclosed quote."
            )
        if header is not None and any(row.cells[len(rows[header].cells) :]):
            raise DataError(f"{path}, line {row.line} has more cells than the header. Quote the label.")
        if "\0" in file + label:
            raise DataError(f"{path}, line {row.line} holds a NUL character. Remove it.")
        entries.append((row.line, _locate(file, path.parent), unicodedata.normalize("NFC", label)))
    spelling = _usual_spellings([label for _, _, label in entries], path)
    return _once_each([(line, file, spelling[label]) for line, file, label in entries], path)


def _once_each(entries: list[tuple[int, Path, str]], path: Path) -> list[tuple[Path, str]]:
    """A file listed twice could end up both trained on and held out."""
    first: dict[Path, tuple[int, str]] = {}
    for line, file, label in entries:
        earlier_line, earlier_label = first.setdefault(file, (line, label))
        if earlier_label != label:
            raise DataError(
                f"{path}, lines {earlier_line} and {line}: {file.name} is labelled both {earlier_label!r} and "
                f"{label!r}. Keep one."
            )
    return [(file, label) for file, (_, label) in first.items()]


def _usual_spellings(labels: list[str], path: Path) -> dict[str, str]:
    """A stray `Cat` or `cat.` among many `cat` would otherwise become a class of its own."""
    usual: dict[str, str] = {}
    spelling = {}
    for label, _ in Counter(labels).most_common():
        # Single letters keep their case: in handwriting, A and a are two classes.
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 1 else label
        spelling[label] = usual.setdefault(key, label)
        if spelling[label] != label:
            logging.getLogger(__name__).warning("%s: reading the label %r as %r.", path, label, usual[key])
    return spelling


def _delimiter(text: str, path: Path) -> str:
    """The one that sets most file names apart. `csv.Sniffer` is misled by titles and by commas in labels."""
    start = text[:20_000]
    return max(
        DELIMITERS, key=lambda d: sum(_names_image(row, path.parent) for row in csv_rows(start, d, path))
    )


def _names_image(row: Row, folder: Path) -> bool:
    return len(row.cells) > 1 and any(_is_image(cell, folder) for cell in row.cells)


def _is_image(cell: str, folder: Path) -> bool:
    return Path(cell).suffix.lower() in EXTENSIONS or os.path.isfile(folder / cell)  # noqa: PTH113 (never raises)


def _columns(rows: list[Row], first: int, path: Path) -> tuple[int | None, int, int]:
    """The header's place, if a row above the data has known headings, and the path and label columns."""
    files = [i for i, cell in enumerate(rows[first].cells) if _is_image(cell, path.parent)]
    for header in reversed(range(first)):
        headings = [re.sub(r"[\W_]", "", cell).lower() for cell in rows[header].cells]
        labels = [i for i, heading in enumerate(headings) if heading in _LABEL_HEADINGS and i not in files]
        if len(labels) > 1:
            names = " and ".join(repr(rows[header].cells[i]) for i in labels)
            raise DataError(f"{path}, line {rows[header].line}: {names} could each be the label. Rename one.")
        if labels:
            paths = [i for i, heading in enumerate(headings) if heading in _PATH_HEADINGS and i in files]
            return header, (paths or files)[0], labels[0]
    others = {i for row in rows[first:] for i, cell in enumerate(row.cells) if cell} - {files[0]}
    if len(others) != 1:
        raise DataError(f"{path} has {len(others)} columns that could hold the label. {_LAYOUT}")
    return None, files[0], others.pop()


def _locate(cell: str, folder: Path) -> Path:
    """Lists made on Windows have backslashes, and macOS stores accented names decomposed."""
    portable = cell.replace("\\", "/")
    spellings = (cell, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
    return folder / next((s for s in spellings if os.path.isfile(folder / s)), portable)  # noqa: PTH113
