"""What users say about their data where a guess would be unsafe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How data is read. Each option is a flag too, which `ap2 export --help` describes.

    A column is named by its heading, or by its number from 1. Several label columns hold 0 or 1 for a class each.
    """

    image_column: str | None = None
    label_column: str | Sequence[str] = ()
    label_separator: str | None = None
    image_folder: str | Path | None = None
    encoding: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    store_model: str | None = None
    folders: Literal["classes", "batches"] | None = None
    spellings: Literal["merge", "keep"] | None = None
    total_rows: Literal["drop", "keep"] | None = None
