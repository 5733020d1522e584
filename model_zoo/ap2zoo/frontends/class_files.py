"""Class names as people write them down: a list, numbered lines, or a dictionary in JSON or Python."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ap2serve.errors import DataError
from ap2serve.text import listed

NAME_FIELDS = ("id2label", "names", "class_names", "classes", "labels")

_SEPARATOR = r"(?P<separator> *[,;:=|\t]\s*| +- +|[.)]? +)"
_NUMBER = r'"?(?P<number>\d{1,9})(\.0)?"?'
_NUMBERED_LINES = (
    re.compile(rf"{_NUMBER}{_SEPARATOR}(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?){_SEPARATOR}{_NUMBER}"),
)
_LONGEST_LINE = 1000
_WAY_OUT = 'Write the names alone, in the order of the logits, as a JSON list: ["cat", "dog"].'


def names_in(text: str, origin: str) -> list[str]:
    """In the order of their numbers, if they have any."""
    text = text.strip()
    if text.startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return _from_literal(parse(text), origin)
        raise DataError(f"{origin} is no list or dictionary of names in JSON or Python. {_WAY_OUT}")
    lines = [line for raw in text.splitlines() if (line := raw.strip().rstrip(",;\t "))]
    if len(lines) == 1:
        return [_unquoted(name.strip()) for name in lines[0].split(",")]
    if max(map(len, lines), default=0) > _LONGEST_LINE:
        raise DataError(f"{origin} has a line of over {_LONGEST_LINE} characters. {_WAY_OUT}")
    for pattern in _NUMBERED_LINES:
        matches = [pattern.fullmatch(line) for line in lines]
        rows = [row for row in matches if row]
        above = lines[: len(lines) - len(rows)]  # a header, and any title over it
        is_table = not above or (len(rows) > 1 and re.search("[,;:|\t]", above[-1]))
        if rows and is_table and all(matches[len(above) :]) and (names := _from_rows(rows, origin)):
            return names
    return [_unquoted(line) for line in lines]


def _from_rows(rows: Sequence[re.Match[str]], origin: str) -> list[str] | None:
    """None if the numbers belong to the names, as in `2 stars` and `Boeing 737`."""
    numbers, names = [int(row["number"]) for row in rows], [row["name"] for row in rows]
    separator = rows[0]["separator"].strip(" ")
    if not separator:
        counts_from = [list(range(first, first + len(rows))) for first in (0, 1)]
        if len(set(names)) < 0.9 * len(names) or (rows[0].start("name") == 0 and numbers != counts_from[0]):
            return None
        if numbers not in counts_from:
            raise DataError(f"The numbers in {origin} may be indices, or parts of the names. {_WAY_OUT}")
    elif all(separator in name and _unquoted(name) == name for name in names):
        raise DataError(f"{origin} has more columns than a number and a name. {_WAY_OUT}")
    return _in_order([(number, _unquoted(name)) for number, name in zip(numbers, names, strict=True)], origin)


def _from_literal(content: Any, origin: str) -> list[str]:
    if isinstance(content, dict):
        if field := next((key for key in NAME_FIELDS if isinstance(content.get(key), dict | list)), None):
            return _from_literal(content[field], origin)
        if all(isinstance(value, int) for value in content.values()):  # torchvision's `class_to_idx`
            return _in_order([(index, _name(name)) for name, index in content.items()], origin)
        return _in_order([(int(index), _name(name)) for index, name in content.items()], origin)
    if not isinstance(content, list):
        raise TypeError
    return [_name(name) for name in content]


def _name(value: Any) -> str:
    if isinstance(value, list):  # Keras gives WordNet's id and the name
        return " ".join(map(_name, value))
    if not isinstance(value, str | int | float):
        raise TypeError
    return str(value)


def _in_order(numbered: Sequence[tuple[int, str]], origin: str) -> list[str]:
    numbers = {number for number, _ in numbered}
    first = 0 if 0 in numbers else 1
    if missing := [str(number) for number in range(first, first + len(numbered)) if number not in numbers]:
        raise DataError(f"{origin} numbers its classes, but has none for {listed(missing, 5)}. {_WAY_OUT}")
    return [name for _, name in sorted(numbered)]


def _unquoted(name: str) -> str:
    is_quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "'\""
    return name[1:-1].replace('""', '"') if is_quoted else name
