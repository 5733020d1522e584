"""Text for replies, terminals and spreadsheets: counts, and users' names and values made safe to repeat."""

import unicodedata
from collections.abc import Sequence

_MAX_QUOTED = 60


def counted(count: int, one: str, many: str = "") -> str:
    """A number with its noun, as in "1 image" and "2 images". Give `many` where adding an s does not do."""
    return f"{count} {one if count == 1 else many or one + 's'}"


def encodable(text: str) -> str:
    """Escapes lone surrogates, which is how Python holds a file name that is not valid UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def quoted(value: object) -> str:
    """A value for an error message, cut to a readable length."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[: _MAX_QUOTED + 1] if isinstance(value, str | bytes) else value)
    return text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "…"


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def printable(text: str) -> str:
    """Escapes control characters, which could move a terminal's cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def spreadsheet_cell(text: str) -> str:
    """Printable, and with a leading apostrophe where a spreadsheet would run the text as a formula."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
