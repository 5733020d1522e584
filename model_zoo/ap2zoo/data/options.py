"""What users say about their data where a guess would be unsafe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

_IN_DOUBT = "[default: stop if in doubt]"


def _flag(text: str, metavar: str | None = None, default: object = None) -> Any:
    return field(default=default, metadata={"help": text, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How data is read. Each option is a flag too."""

    image_column: str | None = _flag("Of a label file: a heading, or a number from 1.", "NAME")
    label_column: str | Sequence[str] = _flag("Likewise. Repeat it for columns of 0 and 1.", "NAME", ())
    label_separator: str | None = _flag("What stands between several labels in one cell.", "TEXT")
    image_folder: str | Path | None = _flag("Where a label file's images are.", "FOLDER")  # noqa: RUF009
    encoding: str | None = _flag("Of text that is not UTF-8 or UTF-16: cp1252, cp1251, cp932...", "NAME")
    group_column: str | None = _flag(
        "The label file's column that names each image's item, such as a patient.  [default: group]", "NAME"
    )
    group_pattern: str | None = _flag("The same from the path, by the first capture.", "REGEX")
    store_model: str | None = _flag("Whose images to take, from a store with several models.", "NAME")
    folders: Literal["classes", "batches"] | None = _flag(
        f"Whether folders name classes, or say nothing about their images.  {_IN_DOUBT}"
    )
    spellings: Literal["merge", "keep"] | None = _flag(
        f"Whether labels such as Co and CO are one class.  {_IN_DOUBT}"
    )
    total_rows: Literal["drop", "keep"] | None = _flag(
        f"For a table's row that may be a total of the others.  {_IN_DOUBT}"
    )
