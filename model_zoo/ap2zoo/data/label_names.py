"""The class names in a label file's cells."""

import ast
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Names = tuple[str, ...]

_MAX_LIST_CHARACTERS = 100_000


def names_in(cell: str, separator: str | None) -> Names | None:
    """A name, a list as JSON or Python writes it, or Label Studio's choices. None for any other structure."""
    value = _structure(cell) if cell.startswith(("[", "{")) and len(cell) < _MAX_LIST_CHARACTERS else cell
    if isinstance(value, dict):
        value = value.get("choices")
    if isinstance(value, str):
        value = value.split(separator) if separator else [value]
    if not isinstance(value, list) or not all(isinstance(name, str | int | float) for name in value):
        return None
    return tuple(unicodedata.normalize("NFC", text) for name in value if (text := str(name).strip()))


def _structure(cell: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell  # a name such as [other]


def tidied(labels: Sequence[Names], path: Path) -> list[Names]:
    """Each image's names once, in their usual spelling. Lists of 0 and 1 become the numbers of their classes."""
    lengths, found = {len(names) for names in labels}, {name for names in labels for name in names}
    if len(lengths) == 1 and lengths.pop() > 1 and found <= {"0", "1", "0.0", "1.0"}:
        return [tuple(str(i) for i, flag in enumerate(flags) if float(flag)) for flags in labels]
    spelling = _usual_spellings([name for names in labels for name in names], path)
    for separator in "|;, ":
        joined = (name for name in spelling if separator in name)
        if name := next((n for n in joined if {part.strip() for part in n.split(separator)} <= found), None):
            advice = f"If it is several, give --task multilabel --label-separator {separator!r}."
            log.warning("%s: reading %r as one label. %s", path, name, advice)
            break
    return [tuple(dict.fromkeys(spelling[name] for name in names)) for names in labels]


def _usual_spellings(labels: list[str], path: Path) -> dict[str, str]:
    """A stray `Cat` or `cat.` among many `cat` would otherwise become a class of its own."""
    usual: dict[str, str] = {}
    spelling = {}
    for label, _ in Counter(labels).most_common():
        # Single letters keep their case: in handwriting, A and a are two classes.
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 1 else label
        spelling[label] = usual.setdefault(key, label)
        if spelling[label] != label:
            log.warning("%s: reading the label %r as %r.", path, label, usual[key])
    return spelling
