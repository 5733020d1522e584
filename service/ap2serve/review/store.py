"""The images that need a person, their labels, and the versions that audits have stopped."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from ap2serve.errors import Ap2Error
from ap2serve.review import audits
from ap2serve.review.database import Database, Sql
from ap2serve.review.records import Entry, Item, Labelled, ModelStatus, Rate, VersionStatus
from ap2serve.text import quoted

AUDIT, REVIEW, LABELLED = range(3)  # an image's state, in the order of the queue
LEASE_S, UNCHECKED_AFTER_S = 600, 86_400
_ROW_BYTES = 1000  # what an image takes beside its file
_DROPS_AT_ONCE = 200
_VERSION = "model = :model AND version = :version"
_PROMISE = ("model", "version", "measure", "class_name", "promised")


class NotStoredError(Ap2Error):
    code, status = "unknown_image", 404


class Store:
    """What a method has written is on the disk when it returns."""

    def __init__(self, location: str, *, create: bool = False) -> None:
        self._database = Database(location, create)
        self._transaction, self.close = self._database.transaction, self._database.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, entries: Sequence[Entry], max_bytes: float, max_age_s: float) -> Counter[str]:
        """An image keeps its first answer. Gives how many unlabelled ones were dropped, by `size` and `age`."""
        with self._transaction(writes=True) as sql:
            for entry in {(entry.model, entry.version): entry for entry in entries}.values():
                _register(sql, entry)
            new = {entry.id: entry for entry in reversed(entries)}
            for id in sql("SELECT id FROM ap2_images WHERE id IN :ids", ids=list(new)).scalars():
                del new[id]
            rows = [_new_row(entry) for entry in new.values()]
            _insert(sql, "ap2_images", rows)
            _insert(sql, "ap2_files", [{"id": id, "data": entry.data} for id, entry in new.items()])
            _count(sql, rows, +1)
            # Or, of images that come again while all are kept, only the easy ones would count as fair.
            if again := [e._asdict() for e in entries if e.fair and new.get(e.id) is not e]:
                sql(
                    "UPDATE ap2_images SET fair = TRUE, created = :created WHERE id = :id AND NOT fair",
                    *again,
                )
            return _drop(sql, max_bytes, time.time() - max_age_s, len(entries) + _DROPS_AT_ONCE)

    def queue(self, limit: int, model: str | None = None, reviewer: str | None = None) -> list[Item]:
        """A `reviewer` gets only what no other holds, holds it in turn, and sees no answer to an audit."""
        query = f"SELECT * FROM ap2_images WHERE state < {LABELLED}" + " AND model = :model" * bool(model)
        query += " AND (held_until < :now OR holder = :reviewer)" * bool(reviewer)
        with self._transaction(writes=bool(reviewer)) as sql:
            values = {"model": model, "reviewer": reviewer, "now": time.time(), "limit": limit}
            rows = sql(f"{query} ORDER BY state, created LIMIT :limit", **values).mappings().all()
            for row in rows if reviewer else ():
                _hold(sql, row["id"], reviewer)
        return [_item(row, blind=bool(reviewer and row["audit"])) for row in rows]

    def skip(self, id: str) -> None:
        with self._transaction(writes=True) as sql:
            _hold(sql, _row(sql, id)["id"], None)

    def image(self, id: str) -> bytes:
        return self.file(id)[1]

    def file(self, id: str) -> tuple[str, bytes]:
        """The model's name, and the file as it was sent."""
        with self._transaction() as sql:
            row = _row(sql, id, "ap2_images JOIN ap2_files USING (id)")
        return row["model"], row["data"]

    def label(self, id: str, label: str | None) -> None:
        """None says that it is none of the classes. An audit's label may stop the version that answered it."""
        with self._transaction(writes=True) as sql:
            row = _row(sql, id)
            if label is not None and label not in _classes(sql, row["model"]):
                advice = "Give a class by name, as /models lists them, or null for none of them."
                raise Ap2Error(f"{row['model']} has no class {quoted(label)}. {advice}", code="unknown_label")
            _move(sql, row, LABELLED, label)
            checks = audits.checks(json.loads(row["promises"]), row["accepted"], row["answer"], label)
            for check in checks if row["audit"] else ():
                _check(sql, row, check)

    def unlabel(self, id: str) -> None:
        with self._transaction(writes=True) as sql:
            row = _row(sql, id)
            _move(sql, row, AUDIT if row["audit"] else REVIEW, None)

    def delete(self, id: str) -> None:
        """What an audit said of its promises stays, or deleting the failures would mend the figures."""
        with self._transaction(writes=True) as sql:
            _delete(sql, [_row(sql, id)])
        self._database.erase_deleted()

    def labelled(self) -> list[Labelled]:
        """Oldest first."""
        query = f"SELECT * FROM ap2_images WHERE state = {LABELLED} ORDER BY created, id"
        with self._transaction() as sql:
            return [Labelled(**row) for row in sql(query).mappings()]

    def stops(self) -> dict[tuple[str, int], str]:
        """Why each stopped version was stopped."""
        with self._transaction() as sql:
            rows = sql("SELECT model, version, stopped FROM ap2_versions WHERE stopped IS NOT NULL")
            return {(model, version): reason for model, version, reason in rows}

    def broken_at(self, model: str) -> float | None:
        """When the image came whose audit last stopped a version. A stop that was lifted does not count."""
        query = "SELECT max(stopped_at) FROM ap2_versions WHERE model = :model AND stopped IS NOT NULL"
        with self._transaction() as sql:
            return sql(query, model=model).scalar()

    def lift(self, model: str, version: int) -> None:
        """Only audits of later images can stop the version again."""
        lift = f"UPDATE ap2_versions SET stopped = NULL, lifted_at = :now WHERE {_VERSION} AND stopped IS NOT NULL"
        with self._transaction(writes=True) as sql:
            sql(lift, model=model, version=version, now=time.time())

    def status(self, in_service: Mapping[str, Iterable[int]]) -> list[ModelStatus]:
        stops, statuses = self.stops(), []
        with self._transaction() as sql:
            totals = {(row.model, row.state): row.images for row in sql("SELECT * FROM ap2_totals")}
            for model in sorted({*in_service, *(model for model, _ in totals)}):
                oldest = f"SELECT min(created) FROM ap2_images WHERE model = :model AND state = {AUDIT}"
                wait_s = max(0, time.time() - (sql(oldest, model=model).scalar() or float("inf")))
                versions = []
                for version in sorted(in_service.get(model, ()), reverse=True):
                    rates, stopped = _rates(sql, model, version), stops.get((model, version))
                    unchecked = not rates or wait_s > UNCHECKED_AFTER_S
                    versions.append(VersionStatus(str(version), stopped, unchecked, rates))
                audit, review, done = (totals.get((model, state), 0) for state in (AUDIT, REVIEW, LABELLED))
                statuses.append(
                    ModelStatus(model, _classes(sql, model), audit, review, done, wait_s, versions)
                )
        return statuses


def _register(sql: Sql, entry: Entry) -> None:
    """A deleted version's audits say nothing of the next one to get its number, so they move to a negative one."""
    values = {"model": entry.model, "version": entry.version, "digest": entry.digest}
    if sql(f"SELECT 1 FROM ap2_versions WHERE {_VERSION} AND digest <> :digest", **values).first():
        lowest = sql("SELECT min(version) FROM ap2_versions").scalar_one()
        for table in ("ap2_versions", "ap2_images", "ap2_checks", "ap2_rates"):
            sql(f"UPDATE {table} SET version = :unused WHERE {_VERSION}", unused=min(lowest, 0) - 1, **values)
    _insert(sql, "ap2_versions", [values | {"classes": json.dumps(entry.classes), "lifted_at": 0}])


def _new_row(entry: Entry) -> dict[str, Any]:
    row = entry._asdict() | {"short_list": json.dumps(entry.short_list), "held_until": 0}
    del row["digest"], row["classes"], row["data"]
    return row | {"state": AUDIT if entry.audit else REVIEW, "size": len(entry.data) + _ROW_BYTES}


def _insert(sql: Sql, table: str, rows: Sequence[dict[str, Any]], on_conflict: str = "DO NOTHING") -> None:
    if rows:
        names, values = ", ".join(rows[0]), ", :".join(rows[0])
        sql(f"INSERT INTO {table} ({names}) VALUES (:{values}) ON CONFLICT {on_conflict}", *rows)


def _row(sql: Sql, id: str, tables: str = "ap2_images") -> Any:
    if row := sql(f"SELECT * FROM {tables} WHERE id = :id", id=id).mappings().first():
        return row
    raise NotStoredError(f"The store has no image {quoted(id)}. It keeps only audits and reviews.")


def _item(row: Any, blind: bool) -> Item:
    named = row["id"], row["model"], str(row["version"]), row["name"]
    said = (None, [], None) if blind else (row["answer"], json.loads(row["short_list"]), row["review_reason"])
    return Item(*named, "audit" if row["audit"] else "review", *said)


def _classes(sql: Sql, model: str) -> list[str]:
    lists = sql("SELECT classes FROM ap2_versions WHERE model = :model ORDER BY version DESC", model=model)
    return list(dict.fromkeys(name for names in lists.scalars() for name in json.loads(names)))


def _hold(sql: Sql, id: str, holder: str | None) -> None:
    update = "UPDATE ap2_images SET holder = :holder, held_until = :until WHERE id = :id"
    sql(update, id=id, holder=holder, until=time.time() + LEASE_S)


def _move(sql: Sql, row: Any, state: int, label: str | None) -> None:
    update = "UPDATE ap2_images SET state = :state, label = :label, labelled_at = :now WHERE id = :id"
    sql(update, id=row["id"], state=state, label=label, now=time.time())
    _count(sql, [row], -1)
    _count(sql, [{**row, "state": state}], +1)
    for check in sql("DELETE FROM ap2_checks WHERE id = :id RETURNING *", id=row["id"]).mappings().all():
        _add(sql, "ap2_rates", check, _PROMISE, audits=-1, events=-check["event"])


def _add(sql: Sql, table: str, row: Any, key: Sequence[str], **amounts: int) -> None:
    """To the table's totals that have the `key` of `row`."""
    sums = ", ".join(f"{name} = {table}.{name} + :{name}" for name in amounts)
    values = {name: row[name] for name in key} | amounts
    _insert(sql, table, [values], f"({', '.join(key)}) DO UPDATE SET {sums}")


def _count(sql: Sql, rows: Sequence[Any], sign: int) -> None:
    for model, state in {(row["model"], row["state"]) for row in rows}:
        sizes = [row["size"] for row in rows if (row["model"], row["state"]) == (model, state)]
        total = {"model": model, "state": state}
        _add(sql, "ap2_totals", total, list(total), images=sign * len(sizes), size=sign * sum(sizes))


def _delete(sql: Sql, rows: Sequence[Any]) -> None:
    if rows:
        sql("DELETE FROM ap2_images WHERE id IN :ids", ids=[row["id"] for row in rows])
        _count(sql, rows, -1)


def _drop(sql: Sql, max_bytes: float, oldest: float, at_most: int) -> Counter[str]:
    """Unlabelled reviews go before unlabelled audits, and the oldest first."""
    excess = int(sql("SELECT sum(size) FROM ap2_totals").scalar() or 0) - max_bytes
    dropped: Counter[str] = Counter()
    rows: list[Any] = []
    for state in (REVIEW, AUDIT):
        query = "SELECT * FROM ap2_images WHERE state = :state" + " AND created < :oldest" * (excess <= 0)
        values = {"state": state, "oldest": oldest, "limit": at_most - len(rows)}
        for row in sql(f"{query} ORDER BY created LIMIT :limit", **values).mappings():
            if row["created"] < oldest or excess > 0:
                dropped["age" if row["created"] < oldest else "size"] += 1
                excess -= row["size"]
                rows.append(row)
    _delete(sql, rows)
    return dropped


def _check(sql: Sql, row: Any, check: audits.Check) -> None:
    """Records the check, and stops the version if it shows the promise to be broken."""
    values = {name: row[name] for name in ("id", "model", "version", "created")} | check._asdict()
    _insert(sql, "ap2_checks", [values])
    _add(sql, "ap2_rates", values, _PROMISE, audits=1, events=check.event)
    if not (check.event and check.promised):
        return
    same = " AND ".join(f"{name} = :{name}" for name in _PROMISE)
    latest = f"""SELECT event FROM ap2_checks WHERE {same}
        AND created > (SELECT lifted_at FROM ap2_versions WHERE {_VERSION})
        ORDER BY created DESC LIMIT {audits.TESTED_AUDITS}"""
    if audits.is_broken(sql(latest, **values).scalars().all(), check.promised):
        promise = f"max_{check.measure}={check.class_name}{':' * bool(check.class_name)}{check.promised:g}"
        reason = (
            f"Audits show that version {row['version']} no longer keeps {promise}. "
            "It accepts nothing until a new version comes or an operator lifts the stop."
        )
        stop = "UPDATE ap2_versions SET stopped = :reason, stopped_at = :created WHERE stopped IS NULL"
        sql(f"{stop} AND {_VERSION}", reason=reason, **values)


def _rates(sql: Sql, model: str, version: int) -> list[Rate]:
    query = f"SELECT * FROM ap2_rates WHERE {_VERSION} AND audits > 0 ORDER BY measure, class_name, promised"
    return [
        Rate(measure, name, promised or None, n, events, events / n, *audits.interval(events, n))
        for _, _, measure, name, promised, n, events in sql(query, model=model, version=version)
    ]
