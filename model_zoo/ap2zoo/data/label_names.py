"""The class names in a label file's cells, and the spellings that mean one class."""

import ast
import json
import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ap2serve.errors import DataError
from ap2zoo.data.class_matching import is_slip, spelling_key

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


def tidied(labels: Sequence[Names]) -> list[Names]:
    """Each image's names once. Lists of 0 and 1 become the numbers of their classes."""
    lengths, found = {len(names) for names in labels}, {name for names in labels for name in names}
    if len(lengths) == 1 and lengths.pop() > 1 and found <= {"0", "1", "0.0", "1.0"}:
        return [tuple(str(i) for i, flag in enumerate(flags) if float(flag)) for flags in labels]
    return [tuple(dict.fromkeys(names)) for names in labels]


def refuse_joined(names: Collection[str], path: Path, multilabel: bool) -> None:
    """A name may be several if its parts are labels too, or, where several are expected, if they recur."""
    for separator in "|;, ":
        parts = {name: {part.strip() for part in name.split(separator)} for name in sorted(names)}
        uses = Counter(part for own in parts.values() for part in own)
        for name, own in parts.items():
            recur = multilabel and any(uses[part] > 1 for part in own)
            if len(own) > 1 and (recur or own <= parts.keys()):
                raise DataError(
                    f"{path}: {name!r} could be one label or several. For several, give --label-separator "
                    f"{separator!r}, with the task multilabel. For one, give --label-separator ''."
                )


def usual_spellings(splits: Sequence[Counter[str]], choice: str | None) -> dict[str, str]:
    """For each label, the name of its class. A slip, or another split's spelling, is no class of its own."""
    counts, alike = sum(splits, Counter[str]()), defaultdict(list)
    for name, _ in counts.most_common():
        alike[name if choice == "keep" else spelling_key(name)].append(name)
    for usual, *others in alike.values():
        for name in others:
            side_by_side = any(name in split and usual in split for split in splits)
            if side_by_side and not choice and not is_slip(name, counts[name], counts[usual]):
                raise DataError(
                    f"The labels {usual!r} ({counts[usual]}) and {name!r} ({counts[name]}) could be one class or "
                    "two. Give --spellings merge or --spellings keep."
                )
            log.info("Reading %r as %r.", name, usual)
    return {name: names[0] for names in alike.values() for name in names}
