"""Transactions on a store's database, and all in which SQLite and PostgreSQL differ."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ap2serve.errors import Ap2Error, OptionError, install_command
from ap2serve.review.location import is_postgresql, is_url, shown

try:
    import alembic.command
    import alembic.config
    import alembic.script
    import psycopg  # noqa: F401  (SQLAlchemy would miss it only later)
    import sqlalchemy
    from alembic.migration import MigrationContext
except ModuleNotFoundError as error:
    raise OptionError(f"A store needs the review extra. Run {install_command('review')}.") from error

Sql = Callable[
    ..., sqlalchemy.CursorResult[*tuple[Any, ...]]
]  # runs a statement, for named values or many rows

_SQLITE = "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON", "journal_size_limit = 64000000"
# The timeouts keep a frozen replica from holding up the others.
_POSTGRESQL_LOCK = """SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '30s';
    SET LOCAL synchronous_commit = on; SELECT pg_advisory_xact_lock(6385714)"""
_POSTGRESQL = {"connect_timeout": "3", "keepalives_idle": "5", "tcp_user_timeout": "10000"}
_PSYCOPG = {"prepare_threshold": None, "client_encoding": "utf8"}  # a pooler cannot keep prepared statements
_LASTING = re.compile("password|authentic|not exist|denied|invalid|not a database|unable to open|readonly")


class StoreError(Ap2Error):
    """The store is down, full or damaged."""

    code, status = "store_unavailable", 503


class Database:
    """With `create`, one that is down for now is no error: the first transaction that can will set it up."""

    def __init__(self, location: str, create: bool) -> None:
        self.name, self._create, self._is_current = shown(location), create, False
        self._is_sqlite = not is_url(location)
        self._engine = _sqlite(Path(location), create) if self._is_sqlite else _postgresql(location)
        self._file = _inode(location) if self._is_sqlite else None
        try:
            self._migrate()
        except Ap2Error as error:
            if not (create and isinstance(error, StoreError)) or _LASTING.search(str(error.__cause__)):
                self.close()
                raise

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[Sql]:
        """Those that write take turns, over all workers and replicas, so none has to think of another."""
        if not self._is_current:
            self._migrate()
        with self._connected(writes) as connection:
            yield lambda statement, *rows, **values: connection.execute(_parsed(statement), rows or values)

    def erase_deleted(self) -> None:
        """SQLite's log still holds what was deleted. PostgreSQL vacuums by itself."""
        if self._is_sqlite:
            with self._connected(writes=False) as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _connected(self, writes: bool) -> Iterator[sqlalchemy.Connection]:
        # SQLite would go on writing to the file that it has open, and nobody could read those labels.
        if self._is_sqlite and _inode(str(self._engine.url.database)) != self._file:
            raise StoreError(
                f"The store {self.name} is gone or replaced. Put it back, or restart the server."
            )
        try:
            with self._engine.begin() as connection:
                if writes:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if self._is_sqlite else _POSTGRESQL_LOCK)
                yield connection
        except sqlalchemy.exc.DBAPIError as error:  # its own text has the statement and the values
            cause = str(error.orig).partition("\n")[0]
            raise StoreError(f"The store {self.name} cannot be used: {cause}.") from error.orig

    def _migrate(self) -> None:
        config, table = alembic.config.Config(), {"version_table": "ap2_format"}
        config.set_main_option("script_location", "ap2serve.review:migrations")
        known = [one.revision for one in alembic.script.ScriptDirectory.from_config(config).walk_revisions()]
        with self._connected(writes=False) as connection:
            found = MigrationContext.configure(connection, opts=table).get_current_revision()
            if self._is_sqlite and self._create:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
        if found is None and not self._create:
            raise OptionError(f"{self.name} is no store. Give the one that `ap2 serve --store` was given.")
        if found and found not in known:
            raise OptionError(f"{self.name} has format {found}, which is too new. Upgrade ap2serve.")
        if found != known[0]:
            with self._connected(writes=True) as connection:
                config.attributes.update(table, connection=connection)
                alembic.command.upgrade(config, "head")
        self._is_current = True


@functools.cache
def _parsed(statement: str) -> sqlalchemy.TextClause:
    ids = [sqlalchemy.bindparam("ids", type_=sqlalchemy.Text, expanding=True)] if ":ids" in statement else []
    return sqlalchemy.text(statement).bindparams(*ids)


def _inode(path: str) -> int | None:
    with suppress(OSError):
        return Path(path).stat().st_ino
    return None


def _sqlite(path: Path, create: bool) -> sqlalchemy.Engine:
    try:
        if create and not path.exists():
            path.touch(0o600)
        path.stat()  # opening and closing it would release this process's locks on it
    except OSError as error:
        raise OptionError(f"The store {path} cannot be opened: {error.strerror}.") from error
    url = sqlalchemy.URL.create("sqlite", database=str(path.absolute()))
    engine = sqlalchemy.create_engine(url, connect_args={"isolation_level": None})
    pragmas = "".join(f"PRAGMA {pragma};" for pragma in _SQLITE)
    sqlalchemy.event.listen(engine, "connect", lambda connection, _: connection.executescript(pragmas))
    return engine


def _postgresql(location: str) -> sqlalchemy.Engine:
    if not is_postgresql(location):
        raise OptionError(
            "A store is a file's path, or a URL like postgresql://USER:PASSWORD@HOST:5432/DATABASE. "
            "In the password, write @ as %40, / as %2F and ? as %3F."
        )
    url = sqlalchemy.make_url(location)
    url = url.set(drivername="postgresql+psycopg", query=_POSTGRESQL | dict(url.query))
    return sqlalchemy.create_engine(url, pool_pre_ping=True, connect_args=_PSYCOPG)
