"""The text of a file, in the encodings that editors and spreadsheets save."""

from pathlib import Path

import charset_normalizer


def read_text(path: Path) -> str | None:
    """None if the file is not text."""
    match = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
    return str(match.best()) if match else None
