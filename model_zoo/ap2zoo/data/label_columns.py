"""Which rows of a label file are data, and which columns hold the image, the labels, the split and the item."""

import re
from collections.abc import Callable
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


def flag(cell: str) -> bool | None:
    """Whether the cell says 1 or 0, as `1`, `1.0` and `True` do. None if it says something else."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return {"false": False, "true": True}.get(cell.lower())


def names_image(row: Row, test: Callable[[str], bool]) -> bool:
    return len(row.cells) > 1 and any(map(test, row.cells))


class LabelTable:
    """Several columns of `labels` hold 0 or 1, for the class in their heading. `header` may be empty.

    Without `guess`, a column with an unknown heading is not taken for the labels.
    """

    def __init__(
        self, rows: list[Row], path: Path, finder: ImageFinder, options: DataOptions, guess: bool
    ) -> None:
        self.path, start = path, rows[:_ROWS_LOOKED_AT]
        self._by_path = any(names_image(row, finder.is_path) for row in start)
        self._is_image = finder.is_path if self._by_path else finder.is_id
        first = next((i for i, row in enumerate(start) if names_image(row, self._is_image)), None)
        if first is None:
            raise NoLabels(
                f"No row of {path} names an image file beside a label. If the rows hold ids, name the images' "
                "folder with --image-folder. To train a regression on a table of numbers, give --target."
            )
        named = [options.label_column] if isinstance(options.label_column, str) else options.label_column
        place = self._header_place(rows, first, [*named, options.image_column or ""])
        self.header = [] if place is None else rows[place].cells
        # Two files joined end to end repeat the header.
        self.rows = [row for row in rows[first if place is None else place + 1 :] if row.cells != self.header]
        self._keys = dict(enumerate(map(_key, self.header)))
        self._filled = {i for row in self.rows for i, cell in enumerate(row.cells) if cell}
        self.image = self._named(options.image_column) if options.image_column else self._image_column()
        splits = self.headed(*_SPLITS)
        self.split = next((i for i in splits if any(split_named(row.cell(i)) for row in self.rows)), None)
        self.group = self._named(options.group_column) if options.group_column else None
        self.labels = list(map(self._named, named)) or self._label_columns(guess or not self.header)
        if self.group is None:
            self.group = next((i for i in self.headed("group") if i not in self.labels), None)

    def heading(self, column: int) -> str:
        return "".join(self.header[column : column + 1]) or str(column + 1)

    def headed(self, *keys: str) -> list[int]:
        return [i for i, key in self._keys.items() if key in keys]

    def _header_place(self, rows: list[Row], first: int, named: list[str]) -> int | None:
        """The last row above the data with a known heading, or else the one just above if it is as wide."""
        known = _PATHS | _IDS | _LABELS | {_key(name) for name in named if name and not name.isdigit()}
        keys = [set(map(_key, row.cells)) for row in rows[: first + 1]]
        if not self._by_path and keys[first] & (_PATHS | _IDS):  # a heading such as 0 is also an image's id
            return first
        headed = (i for i in reversed(range(first)) if len(rows[i].cells) > 1 and known & keys[i])
        as_wide = first > 0 and sum(map(bool, rows[first - 1].cells)) >= sum(map(bool, rows[first].cells))
        return next(headed, first - 1 if as_wide else None)

    def _named(self, name: str) -> int:
        if name in self.header:
            return self.header.index(name)
        if _key(name) and len(alike := self.headed(_key(name))) == 1:
            return alike[0]
        if name.isdecimal() and int(name) - 1 in self._filled:
            return int(name) - 1
        found = (
            f"Its columns are {listed(self.header)}"
            if self.header
            else "With no header, give a number from 1"
        )
        raise UnclearLabels(f"{self.path} has no column {name!r}. {found}.")

    def _image_column(self) -> int:
        """Row numbers and labels can look like ids too, so the heading counts first, and then how many are found."""
        ranks = {}
        for i in sorted(self._filled):
            if found := set(filter(self._is_image, (row.cell(i) for row in self.rows[:_ROWS_LOOKED_AT]))):
                as_ids = () if self._by_path else (self._keys.get(i) in _IDS, len(found))
                ranks[i] = (self._keys.get(i) in _PATHS, as_ids)
        best = [i for i, rank in ranks.items() if rank == max(ranks.values())]
        if not best or (len(best) > 1 and not self._by_path):
            raise UnclearLabels(
                f"It is not clear which column of {self.path} names the image. Give --image-column."
            )
        return best[0]

    def _label_columns(self, guess: bool) -> list[int]:
        path, taken = self.path, {self.image, self.split, self.group}
        filled = sorted(self._filled - taken)
        if path.name == "_classes.csv" and self._are_flags(filled):  # Roboflow's, whatever the names
            return filled
        if path.name == "val_annotations.txt" and not self.header:  # Tiny ImageNet's: a box follows the class
            return filled[:1]
        known = [i for i in self.headed(*_LABELS) if i not in taken]
        others = [i for i in filled if self._keys.get(i) not in _NEVER_LABELS]
        ids, groups = self.headed("id"), self.headed("group")
        others = [i for i in others if i not in ids] or ([] if self.headed("annotationid") else others)
        if not known and others and others == groups:
            raise UnclearLabels(
                f"{path} has no labels beside its column 'group', which names items such as patients. "
                "Add a column of labels, or give --label-column group if it holds them."
            )
        candidates = known or [i for i in others if i not in groups or self._are_flags(others)]
        if not set(candidates) & set(filled):
            raise NoLabels(
                f"{path} lists images, but no labels. If a column holds them, give --label-column."
            )
        if len(known) == 1 or (guess and not known and (len(candidates) == 1 or self._are_flags(candidates))):
            return candidates
        names = list(map(self.heading, candidates))
        which = " and ".join(map(repr, names)) if len(names) == 2 else listed(names)
        raise UnclearLabels(
            f"{path}: the column{'s' * (len(names) > 1)} {which} could hold the label. Give --label-column."
        )

    def _are_flags(self, columns: list[int]) -> bool:
        """Judged by most rows, so that a slip in one is reported by its line."""
        flagged = sum(all(flag(row.cell(i)) is not None for i in columns) for row in self.rows)
        return bool(self.header) and len(columns) > 1 and flagged > len(self.rows) / 2


def _key(heading: str) -> str:
    """A heading such as ♠ has no letters, and is still a heading."""
    return re.sub(r"[\W_]", "", heading).lower() or heading
