"""Where a store is: a SQLite file, or a PostgreSQL URL. No message ever repeats a password."""

import re
from contextlib import suppress
from pathlib import Path

# With a second @, or a / or ? before the first, part of a password would be taken for the host.
_POSTGRESQL = re.compile(r"postgres(?:ql)?(?:\+psycopg)?://(?:[^@/?]*@)?([\w.\[\]:-]*(?:/[^@?]*)?)(\?[^@]*)?")
_ANY_URL = re.compile(r"[\w+]{2,}:/|password\s*=")


def is_url(location: str) -> bool:
    return bool(_ANY_URL.search(location))


def is_postgresql(location: str) -> bool:
    match = _POSTGRESQL.fullmatch(location)
    return bool(match and re.match(r"(\[.*\]|[^:/]*)(:\d+)?(/|$)", match[1]))


def is_store(location: str) -> bool:
    with suppress(OSError, ValueError), Path(location).open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"
    return is_url(location)


def shown(location: str) -> str:
    """For messages and records: with no user, password or query."""
    if is_postgresql(location):
        return _POSTGRESQL.sub(r"postgresql://\1", location)
    return "the URL" if is_url(location) else location
