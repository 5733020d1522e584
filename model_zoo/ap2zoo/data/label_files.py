"""A file of images and their labels, as people, spreadsheets and labelling tools save it."""

import logging
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.text import listed, quoted
from ap2serve.text_files import DELIMITERS, Row, csv_rows, read_text
from ap2zoo.data import label_records
from ap2zoo.data.class_matching import composed, spelling_key
from ap2zoo.data.entries import Entry
from ap2zoo.data.finding import ImageFinder
from ap2zoo.data.label_columns import LabelTable, NoLabels, flag, names_image
from ap2zoo.data.label_names import Names, names_in, refuse_joined, tidied
from ap2zoo.data.options import DataOptions
from ap2zoo.data.splits import split_named

log = logging.getLogger(__name__)


def read_label_file(path: Path, options: DataOptions, multilabel: bool, *, guess: bool = True) -> list[Entry]:
    """Each image once. Unless `multilabel`, each has exactly one label. The images are not opened here."""
    text, finder = read_text(path, options.encoding), ImageFinder(path, options.image_folder)
    if path.suffix.lower() in label_records.SUFFIXES:
        rows = label_records.record_rows(text, path, finder.is_path)
    else:
        rows = csv_rows(text, _delimiter(text, path, finder), path)
    table = LabelTable(rows, path, finder, options, guess)
    written = [(row, _labels(table, row, options.label_separator, multilabel)) for row in table.rows]
    labelled = [(row, names) for row, names in written if names is not None]
    if not labelled or {names for _, names in labelled} == {("-1",)}:  # as Hugging Face hides a test's labels
        raise NoLabels(f"{path} lists images, but no labels.")
    headings = listed(list(map(table.heading, table.labels)))
    log.info("%s: images from the column %r, labels from %s", path, table.heading(table.image), headings)
    if left_out := len(written) - len(labelled):
        log.warning("%s: left out %d of %d rows for having no label.", path, left_out, len(written))
    rows, labels = [row for row, _ in labelled], tidied([names for _, names in labelled])
    if options.label_separator is None and len(table.labels) == 1 and max(map(len, labels)) == 1:
        refuse_joined({name for names in labels for name in names}, path, multilabel)
    entries: dict[Path, tuple[Row, Entry]] = {}
    for row, file, names in zip(
        rows, finder.find([row.cell(table.image) for row in rows]), labels, strict=True
    ):
        entry = _entry(table, row, file, names, multilabel)
        first, earlier = entries.setdefault(file, (row, entry))
        if earlier != entry:
            entries[file] = first, _merged(table, (first, row), earlier, entry, multilabel)
    return [entry for _, entry in entries.values()]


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


def _labels(table: LabelTable, row: Row, separator: str | None, multilabel: bool) -> Names | None:
    """None for an image that a labelling tool exports although nobody has labelled it."""
    _check_cells(table, row)
    # Label Studio has a row for each annotation, and perhaps for tasks that have none.
    annotations, cancelled = (
        list(map(row.cell, table.headed(key))) for key in ("annotationid", "wascancelled")
    )
    if not all(annotations) or any(map(flag, cancelled)):
        return None
    if len(table.labels) > 1:
        flagged = tuple(composed(table.heading(i)) for i in table.labels if _is_set(table, row, i))
        return None if flagged == ("Unlabeled",) or not (flagged or multilabel) else flagged  # Roboflow's
    cell = row.cell(table.labels[0])
    has_boxes = table.labels == table.headed("predictionstring")  # Kaggle's ImageNet
    if (names := tuple(cell.split()[::5]) if has_boxes else names_in(cell, separator)) is None:
        raise _fault(table, f"{quoted(cell)} is no class name, nor a list of them. Give --label-column.", row)
    return None if annotations and not (names or multilabel) else names


def _check_cells(table: LabelTable, row: Row) -> None:
    used = "".join(map(row.cell, (table.image, *table.labels)))
    if not row.cell(table.image):
        raise _fault(table, "there is no path. Fill it in, or remove the row.", row)
    if "\n" in used:
        raise _fault(table, "a cell runs over several lines. Look for an unclosed quote.", row)
    if table.header and any(row.cells[len(table.header) :]):
        raise _fault(table, "there are more cells than in the header. Quote the label.", row)
    if "\0" in used or "\\u0000" in used:
        raise _fault(table, "there is a NUL character. Remove it.", row)


def _is_set(table: LabelTable, row: Row, column: int) -> bool:
    if (is_set := flag(cell := row.cell(column))) is None:
        raise _fault(
            table, f"the column {table.heading(column)!r} has {quoted(cell)}, where 0 or 1 belongs.", row
        )
    return is_set


def _entry(table: LabelTable, row: Row, file: Path, names: Names, multilabel: bool) -> Entry:
    image, split = repr(row.cell(table.image)), None
    if len(names) > 1 and not multilabel:
        several = f"{image} has several labels: {listed(names)}"
        raise _fault(table, f"{several}. Keep one, or train or export with --task multilabel.", row)
    if not names and not multilabel:
        raise _fault(table, f"{image} has no label. Fill it in, or remove the row.", row)
    if table.split is not None and not (split := split_named(spelling_key(cell := row.cell(table.split)))):
        raise _fault(table, f"{quoted(cell)} is no split. Write train, validation or test.", row)
    return Entry(file, names, split, None if table.group is None else row.cell(table.group) or None)


def _merged(table: LabelTable, rows: tuple[Row, Row], one: Entry, other: Entry, multilabel: bool) -> Entry:
    """A file listed twice could end up both trained on and held out."""
    image, ours, theirs = repr(rows[1].cell(table.image)), one.labels or (), other.labels or ()
    if one.split != other.split:
        raise _fault(
            table, f"{image} is in both the {one.split} and the {other.split} split. Keep one.", *rows
        )
    if one.group != other.group:
        raise _fault(
            table, f"{image} is in both the groups {one.group!r} and {other.group!r}. Keep one.", *rows
        )
    disagreement = f"{image} is labelled both {listed(ours)} and {listed(theirs)}. Keep one"
    if table.headed("annotationid") and set(ours) != set(theirs):
        raise _fault(table, f"{disagreement} annotation.", *rows)
    if not multilabel:
        raise _fault(table, f"{disagreement}, or train or export with --task multilabel.", *rows)
    return one._replace(labels=tuple(dict.fromkeys(ours + theirs)))


def _fault(table: LabelTable, problem: str, *rows: Row) -> DataError:
    unit = "record" if table.path.suffix.lower() in (".json", ".xml") else "line"
    places = " and ".join(str(row.line) for row in rows)
    return DataError(f"{table.path}, {unit}{'s' * (len(rows) > 1)} {places}: {problem}")
