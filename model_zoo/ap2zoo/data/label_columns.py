"""Which rows of a label file are data, and which columns hold the image, the labels and the split."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ap2serve.errors import DataError
from ap2serve.text import listed
from ap2serve.text_files import Row
from ap2zoo.data.finding import ImageFinder
from ap2zoo.data.options import DataOptions
from ap2zoo.data.splits import split_named

_PATHS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename", "imageid"}
_IDS = {"id", "idcode", "img", "imgid", "name"}
_LABELS = {"label", "labels", "labelname", "class", "classname", "category", "target", "choice", "choices"}
_SPLITS = {"split", "set", "subset", "dataset", "partition"}
_LABEL_STUDIO = {
    "annotationid",
    "annotator",
    "createdat",
    "updatedat",
    "leadtime",
    "wascancelled",
    "agreement",
}
_NEVER_LABELS = {"", "unnamed0", "text", "caption", "prompt", "description", *_LABEL_STUDIO}
_ROWS_LOOKED_AT = 200


class NoLabels(DataError):
    """The file is not a list of labelled images at all, so a folder that holds it can do without it."""


class UnclearLabels(DataError):
    """The file lists images, but which column has their labels is open."""


@dataclass(frozen=True)
class LabelColumns:
    header: Row | None
    rows: list[Row]
    image: int
    labels: list[int]  # several hold 0 or 1, for the class in their heading
    split: int | None
    group: int | None

    def heading(self, column: int) -> str:
        return (self.header and self.header.cell(column)) or str(column + 1)

    def headed(self, key: str) -> int | None:
        keys = _keys(self.header)
        return keys.index(key) if key in keys else None


def flag(cell: str) -> bool | None:
    """Whether the cell says 1 or 0, as `1`, `1.0` and `True` do. None if it says something else."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return {"false": False, "true": True}.get(cell.lower())


def names_image(row: Row, test: Callable[[str], bool]) -> bool:
    return len(row.cells) > 1 and any(map(test, row.cells))


def find_columns(
    rows: list[Row], path: Path, finder: ImageFinder, options: DataOptions, guess: bool
) -> LabelColumns:
    """Without `guess`, a column with an unknown heading is not taken for the labels."""
    start = rows[:_ROWS_LOOKED_AT]
    by_path = any(names_image(row, finder.is_path) for row in start)
    is_image = finder.is_path if by_path else finder.is_id
    first = next((i for i, row in enumerate(start) if names_image(row, is_image)), None)
    if first is None:
        raise NoLabels(
            f"No row of {path} names an image file beside a label. If the rows hold ids, name the images' folder "
            "with --image-folder. To train a regression on a table of numbers, give --target."
        )
    named = [options.label_column] if isinstance(options.label_column, str) else list(options.label_column)
    place = _header_place(rows, first, by_path, [*named, options.image_column or ""])
    header = None if place is None else rows[place]
    data = rows[first if place is None else place + 1 :]
    if header:  # two files may have been joined end to end
        data = [row for row in data if row.cells != header.cells]
    if options.image_column:
        image = _named(options.image_column, header, data, path)
    else:
        image = _image_column(header, data[:_ROWS_LOOKED_AT], is_image, by_path, path)
    splits = (i for i, key in enumerate(_keys(header)) if key in _SPLITS)
    split = next((i for i in splits if any(split_named(row.cell(i)) for row in data)), None)
    labels = [_named(name, header, data, path) for name in named]
    group = _named(options.group_column, header, data, path) if options.group_column else None
    labels = labels or _label_columns(header, data, {image, split, group}, path, guess)
    if group is None:
        group = next((i for i, key in enumerate(_keys(header)) if key == "group" and i not in labels), None)
    return LabelColumns(header, data, image, labels, split, group)


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _keys(header: Row | None) -> list[str]:
    return [_key(cell) for cell in header.cells] if header else []


def _header_place(rows: list[Row], first: int, by_path: bool, named: Sequence[str]) -> int | None:
    """The last row above the data with a known heading, or else the one just above if it is as wide."""
    known = _PATHS | _IDS | _LABELS | {_key(name) for name in named if name and not name.isdigit()}
    if not by_path and set(_keys(rows[first])) & (_PATHS | _IDS):  # a heading such as 0 is also an image's id
        return first
    headed = (i for i in reversed(range(first)) if len(rows[i].cells) > 1 and known & set(_keys(rows[i])))
    as_wide = first > 0 and sum(map(bool, rows[first - 1].cells)) >= sum(map(bool, rows[first].cells))
    return next(headed, first - 1 if as_wide else None)


def _named(name: str, header: Row | None, data: list[Row], path: Path) -> int:
    headings = header.cells if header else []
    if name in headings:
        return headings.index(name)
    if _key(name) and _keys(header).count(_key(name)) == 1:
        return _keys(header).index(_key(name))
    if name.isdecimal() and 1 <= int(name) <= max((len(row.cells) for row in data), default=0):
        return int(name) - 1
    found = f"Its columns are {listed(headings)}" if header else "It has no header, so give a number from 1"
    raise UnclearLabels(f"{path} has no column {name!r}. {found}.")


def _image_column(
    header: Row | None, rows: list[Row], is_image: Callable[[str], bool], by_path: bool, path: Path
) -> int:
    """Row numbers and labels can look like ids too, so the heading counts first, and then how many are found."""
    keys = dict(enumerate(_keys(header)))
    counts = [
        len({row.cell(i) for row in rows if is_image(row.cell(i))})
        for i in range(max((len(row.cells) for row in rows), default=0))
    ]
    ranks = {
        i: (keys.get(i) in _PATHS, keys.get(i) in _IDS, count) for i, count in enumerate(counts) if count
    }
    if by_path:
        ranks = {i: (is_path, False, 0) for i, (is_path, _, _) in ranks.items()}
    best = [i for i, rank in ranks.items() if rank == max(ranks.values())]
    if not best or (len(best) > 1 and not by_path):
        raise UnclearLabels(f"It is not clear which column of {path} names the image. Give --image-column.")
    return best[0]


def _label_columns(
    header: Row | None, data: list[Row], taken: set[int | None], path: Path, guess: bool
) -> list[int]:
    keys = dict(enumerate(_keys(header)))
    filled = sorted({i for row in data for i, cell in enumerate(row.cells) if cell} - taken)
    if path.name == "_classes.csv" and header and _are_flags(data, filled):  # Roboflow's, whatever the names
        return filled
    if path.name == "val_annotations.txt" and not header:  # Tiny ImageNet's: a box follows the class
        return filled[:1]
    known = [i for i, key in keys.items() if key in _LABELS and i not in taken]
    # A heading such as ♠ has no letters, and is still a heading.
    others = [
        i for i in filled if keys.get(i) not in _NEVER_LABELS or (not keys[i] and header and header.cell(i))
    ]
    others = [i for i in others if keys.get(i) != "id"] or ([] if "annotationid" in keys.values() else others)
    if not known and not _are_flags(data, others) and "group" in map(keys.get, others):
        others = [i for i in others if keys.get(i) != "group"]
        if not others:
            raise UnclearLabels(
                f"{path} has no labels beside its column 'group', which names items such as patients. "
                "Add a column of labels, or give --label-column group if it holds them."
            )
    candidates = known or others
    if not set(candidates) & set(filled):
        raise NoLabels(f"{path} lists images, but no labels. If a column holds them, give --label-column.")
    guess = guess or header is None
    if len(known) == 1 or (
        guess and not known and (len(others) == 1 or (header and _are_flags(data, others)))
    ):
        return candidates
    if header is None:
        raise UnclearLabels(
            f"{path} has {len(others)} columns that could hold the label, and no header. "
            "Give its number with --label-column."
        )
    names = [header.cell(i) for i in candidates]
    which = " and ".join(map(repr, names)) if len(names) == 2 else listed(names)
    raise UnclearLabels(
        f"{path}: {which} could {'each ' * (len(names) > 1)}be the label. Give --label-column."
    )


def _are_flags(data: list[Row], columns: list[int]) -> bool:
    """Judged by most rows, so that a slip in one is reported by its line."""
    flagged = sum(all(flag(row.cell(i)) is not None for i in columns) for row in data)
    return len(columns) > 1 and flagged > len(data) / 2
