"""A file of images and their labels, as people, spreadsheets and labelling tools save it."""

import logging
import unicodedata
from pathlib import Path
from typing import NamedTuple

from ap2serve.errors import DataError
from ap2serve.text import listed, quoted
from ap2serve.text_files import DELIMITERS, Row, csv_rows, read_text
from ap2zoo.data import label_records
from ap2zoo.data.class_matching import spelling_key
from ap2zoo.data.finding import ImageFinder
from ap2zoo.data.label_columns import LabelColumns, NoLabels, find_columns, flag, names_image
from ap2zoo.data.label_names import Names, names_in, refuse_joined, tidied
from ap2zoo.data.options import DataOptions
from ap2zoo.data.splits import Split, split_named

log = logging.getLogger(__name__)


class LabelledFile(NamedTuple):
    file: Path
    labels: Names
    split: Split | None = None
    group: str | None = None


def read_label_file(
    path: Path, options: DataOptions, *, multilabel: bool = False, guess: bool = True
) -> list[LabelledFile]:
    """Each image once. Unless `multilabel`, each has exactly one label. The images are not opened here."""
    text, finder = read_text(path, options.encoding), ImageFinder(path, options.image_folder)
    if path.suffix.lower() in label_records.SUFFIXES:
        rows = label_records.record_rows(text, path, finder.is_path)
    else:
        rows = csv_rows(text, _delimiter(text, path, finder), path)
    columns = find_columns(rows, path, finder, options, guess)
    reader = _RowReader(path, columns, options.label_separator, multilabel)
    labelled = [(row, names) for row in columns.rows if (names := reader.labels(row)) is not None]
    if not labelled or {names for _, names in labelled} == {("-1",)}:  # as Hugging Face hides a test's labels
        raise NoLabels(f"{path} lists images, but no labels.")
    headings = listed([columns.heading(column) for column in columns.labels])
    log.info("%s: images from the column %r, labels from %s", path, columns.heading(columns.image), headings)
    if left_out := len(columns.rows) - len(labelled):
        log.warning("%s: left out %d of %d rows for having no label.", path, left_out, len(columns.rows))
    rows, labels = [row for row, _ in labelled], tidied([names for _, names in labelled])
    if options.label_separator is None and len(columns.labels) == 1 and max(map(len, labels)) == 1:
        refuse_joined({name for names in labels for name in names}, path, multilabel)
    if not multilabel:
        reader.check_one_label(rows, labels)
    return reader.once_each(rows, _files([row.cell(columns.image) for row in rows], finder, path), labels)


def _delimiter(text: str, path: Path, finder: ImageFinder) -> str:
    """The one that sets most images apart. `csv.Sniffer` is misled by titles and by commas in labels."""
    starts = {mark: csv_rows(text[:20_000], mark, path) for mark in DELIMITERS + " "}
    for marks, test in (
        (DELIMITERS, finder.is_path),
        (" ", finder.is_path),
        (DELIMITERS + " ", finder.is_id),
    ):
        counts = {mark: sum(names_image(row, test) for row in starts[mark]) for mark in marks}
        if any(counts.values()):
            return max(counts, key=counts.__getitem__)
    return ","


def _files(cells: list[str], finder: ImageFinder, path: Path) -> list[Path]:
    """One that is not found is reported by name when the images are read."""
    found = finder.find(cells)
    if not any(found):
        advice = "Name their folder with --image-folder."
        log.warning(
            "%s: none of its images, such as %s, is in %s. %s", path, quoted(cells[0]), finder.folder, advice
        )
    return [file or finder.folder / cell.replace("\\", "/") for file, cell in zip(found, cells, strict=True)]


class _RowReader:
    def __init__(self, path: Path, columns: LabelColumns, separator: str | None, multilabel: bool) -> None:
        self._path, self._columns, self._separator, self._multilabel = path, columns, separator, multilabel
        self._unit = "record" if path.suffix.lower() in (".json", ".xml") else "line"
        # Label Studio's, which has a row for each annotation, and perhaps for tasks that have none.
        self._annotation, self._cancelled = columns.headed("annotationid"), columns.headed("wascancelled")
        self._has_boxes = columns.labels == [columns.headed("predictionstring")]  # Kaggle's ImageNet

    def labels(self, row: Row) -> Names | None:
        """None for an image that a labelling tool exports although nobody has labelled it."""
        self._check_cells(row)
        if self._annotation is not None and not row.cell(self._annotation):
            return None
        if self._cancelled is not None and flag(row.cell(self._cancelled)):
            return None
        flagged = len(self._columns.labels) > 1
        names = self._flagged(row) if flagged else self._written(row)
        if flagged and names == ("Unlabeled",):  # Roboflow's
            return None
        unlabelled = not names and not self._multilabel and (flagged or self._annotation is not None)
        return None if unlabelled else names

    def check_one_label(self, rows: list[Row], labels: list[Names]) -> None:
        for row, names in zip(rows, labels, strict=True):
            if len(names) > 1:
                several = f"{self._image(row)} has several labels: {listed(names)}"
                raise self._fault(row, f": {several}. Keep one, or train or export with --task multilabel.")
        if () in labels:
            row = rows[labels.index(())]
            raise self._fault(row, f": {self._image(row)} has no label. Fill it in, or remove the row.")

    def once_each(self, rows: list[Row], files: list[Path], labels: list[Names]) -> list[LabelledFile]:
        """A file listed twice could end up both trained on and held out."""
        entries: dict[Path, tuple[Row, LabelledFile]] = {}
        for row, file, names in zip(rows, files, labels, strict=True):
            split = self._split(row)
            group = None if self._columns.group is None else row.cell(self._columns.group) or None
            first, entry = entries.setdefault(file, (row, LabelledFile(file, names, split, group)))
            both = f"{self._path}, {self._unit}s {first.line} and {row.line}: {file.name}"
            if entry.split != split:
                raise DataError(f"{both} is in both the {entry.split} and the {split} split. Keep one.")
            if entry.group != group:
                raise DataError(f"{both} is in both the groups {entry.group!r} and {group!r}. Keep one.")
            if set(entry.labels) == set(names):
                continue
            disagreement = f"{both} is labelled both {listed(entry.labels)} and {listed(names)}. Keep one"
            if self._annotation is not None:
                raise DataError(f"{disagreement} annotation.")
            if not self._multilabel:
                raise DataError(f"{disagreement}, or train or export with --task multilabel.")
            entries[file] = first, entry._replace(labels=tuple(dict.fromkeys(entry.labels + names)))
        return [entry for _, entry in entries.values()]

    def _split(self, row: Row) -> Split | None:
        if self._columns.split is None:
            return None
        if split := split_named(spelling_key(cell := row.cell(self._columns.split))):
            return split
        raise self._fault(row, f": {quoted(cell)} is no split. Write train, validation or test.")

    def _check_cells(self, row: Row) -> None:
        header = self._columns.header
        used = "".join(row.cell(column) for column in (self._columns.image, *self._columns.labels))
        if not row.cell(self._columns.image):
            raise self._fault(row, ": there is no path. Fill it in, or remove the row.")
        if "\n" in used:
            raise self._fault(row, ": a cell runs over several lines. Look for an unclosed quote.")
        if header is not None and any(row.cells[len(header.cells) :]):
            raise self._fault(row, " has more cells than the header. Quote the label.")
        if "\0" in used or "\\u0000" in used:
            raise self._fault(row, " holds a NUL character. Remove it.")

    def _written(self, row: Row) -> Names:
        cell = row.cell(self._columns.labels[0])
        names = tuple(cell.split()[::5]) if self._has_boxes else names_in(cell, self._separator)
        if names is None:
            raise self._fault(
                row, f": {quoted(cell)} is no class name, nor a list of them. Give --label-column."
            )
        return names

    def _flagged(self, row: Row) -> Names:
        names = []
        for column in self._columns.labels:
            name, cell = self._columns.heading(column), row.cell(column)
            if flag(cell) is None:
                raise self._fault(row, f": the column {name!r} has {quoted(cell)}, where 0 or 1 belongs.")
            if flag(cell):
                names.append(unicodedata.normalize("NFC", name))
        return tuple(names)

    def _image(self, row: Row) -> str:
        return repr(row.cell(self._columns.image))

    def _fault(self, row: Row, what: str) -> DataError:
        return DataError(f"{self._path}, {self._unit} {row.line}{what}")
