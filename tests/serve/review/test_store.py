import shutil
import sqlite3
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from ap2serve.errors import Ap2Error
from ap2serve.review.location import is_store, shown
from ap2serve.review.store import LEASE_S, UNCHECKED_AFTER_S, Store
from tests.serve.review.stores import NO_LIMITS, PASSWORD, entry

FORMAT_1 = Path(__file__).parents[2] / "fixtures/store-v1.db"


def review(data, **changes):
    return entry(data, audit=False, fair=False, accepted=False, **changes)


def ids(things):
    return [thing.id for thing in things]


def status(store):
    return store.status({"m": [1]})[0]


def counts(store):
    found = status(store)
    return found.waiting_audits, found.waiting_reviews, found.labelled


def label_all(store, entries, label):
    store.add(entries, *NO_LIMITS)
    for one in entries:
        store.label(one.id, label)


def test_an_image_goes_through_the_queue_once(store):
    name = "'; DROP TABLE ap2_images; -- :id %s <b>é"
    first, audit, other = review(1, name=name), entry(b"\0\xff"), review(3, model="other")
    store.add([first, first, audit, other], *NO_LIMITS)
    store.add([review(1, version=2)], *NO_LIMITS)
    assert ids(store.queue(9)) == ids([audit, first, other])
    assert [(item.name, item.version, item.reason) for item in store.queue(9, "m")[1:]] == [
        (name, "1", "review")
    ]
    assert (store.image(audit.id), counts(store)) == (b"\0\xff", (1, 1, 0))

    with pytest.raises(Ap2Error, match="m has no class 'Cat'"):
        store.label(first.id, "Cat")
    for id, label in ((first.id, "cat"), (first.id, "dog"), (audit.id, None)):
        store.label(id, label)
    store.add([first], *NO_LIMITS)
    assert [(row.id, row.label, row.answer, row.fair) for row in store.labelled()] == [
        (first.id, "dog", "cat", False),
        (audit.id, None, "cat", True),
    ]
    assert [(rate.measure, rate.count, rate.audits) for rate in status(store).versions[0].rates] == [
        ("automated", 1, 1),
        ("error", 1, 1),
    ]
    assert counts(store) == (0, 0, 2)
    store.add([first._replace(fair=True)], *NO_LIMITS)
    assert store.labelled()[0].fair

    store.unlabel(audit.id)
    store.delete(first.id)
    assert (ids(store.queue(9)), counts(store), status(store).versions[0].rates) == (
        ids([audit, other]),
        (1, 0, 0),
        [],
    )
    with pytest.raises(Ap2Error, match="has no image"):
        store.image(first.id)


def test_no_two_reviewers_hold_one_image(store, location, monkeypatch):
    store.add([entry(i) for i in range(8)], *NO_LIMITS)
    with Store(location) as replica, ThreadPoolExecutor(4) as pool:
        held = list(pool.map(lambda i: (store, replica)[i % 2].queue(2, reviewer=f"r{i}"), range(4)))
    assert len({item.id for items in held for item in items}) == 8
    assert {(item.label, *item.short_list) for items in held for item in items} == {(None,)}
    store.skip(held[0][0].id)
    assert (store.queue(9, reviewer="r0"), store.queue(9, reviewer="late")) == (held[0][1:], [])
    later = time.time() + LEASE_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert len(store.queue(9, reviewer="late")) == 8


def test_limits_drop_reviews_first_and_never_a_label(store):
    old = time.time() - 2 * UNCHECKED_AFTER_S
    kept, audit, reviews = entry(0, created=old), entry(1), [review(i) for i in (2, 3, 4)]
    label_all(store, [kept], "cat")
    assert not status(store).versions[0].unchecked
    store.add([entry(5, created=old), review(6, created=old), audit, *reviews], *NO_LIMITS)
    assert status(store).versions[0].unchecked
    assert store.add([], 1e9, UNCHECKED_AFTER_S) == {"age": 2}
    assert store.add([], 3500, UNCHECKED_AFTER_S) == {"size": 2}
    assert ids(store.queue(9)) == ids([audit, reviews[-1]])
    assert store.add([review(7)], 1, UNCHECKED_AFTER_S) == {"size": 3}
    assert (ids(store.labelled()), counts(store)) == ([kept.id], (0, 0, 1))


@pytest.mark.parametrize(
    ("promises", "words"),
    [({"max_error": 0.02}, "max_error=0.02"), ({"max_miss": {"dog": 0.02}}, "max_miss=dog:0.02")],
)
def test_audits_stop_one_version_until_it_is_lifted(store, promises, words):
    label_all(store, [review(i, promises=promises) for i in range(8)], "dog")
    label_all(store, [entry(i, promises, accepted=False) for i in range(10, 13)], "dog")
    label_all(store, [entry(i, promises) for i in range(20, 24)], "dog")
    store.lift("m", 1)  # not stopped, so the evidence stays
    assert store.stops() == {}
    wrong = [entry(i, promises) for i in range(30, 34)]
    label_all(store, wrong, "dog")
    store.unlabel(wrong[0].id)
    assert list(store.stops()) == [("m", 1)]
    assert wrong[0].created <= store.broken_at("m") <= wrong[-1].created
    assert words in status(store).versions[0].stopped

    store.lift("m", 1)
    store.label(wrong[0].id, "dog")
    label_all(store, [entry(40, promises)], "dog")
    assert (store.stops(), store.broken_at("m")) == ({}, None)
    label_all(store, [entry(i, promises) for i in range(50, 57)], "dog")
    assert list(store.stops()) == [("m", 1)]


def test_a_deleted_image_is_in_none_of_the_files(tmp_path):
    secret = entry(b"a face " * 2000)
    with Store(str(tmp_path / "review.db"), create=True) as store:
        store.add([secret], *NO_LIMITS)
        store.delete(secret.id)
        for file in tmp_path.iterdir():
            assert b"a face" not in file.read_bytes()
            assert file.stat().st_mode & 0o077 == 0


def test_no_label_is_acknowledged_while_the_file_is_gone_or_replaced(tmp_path):
    path, one = tmp_path / "review.db", entry(1)
    with Store(str(path), create=True) as store:
        store.add([one], *NO_LIMITS)
        moved = path.rename(tmp_path / "moved.db")
        for _ in ("gone", "replaced"):
            with pytest.raises(Ap2Error, match="gone or replaced"):
                store.label(one.id, "dog")
            shutil.copy(moved, path)
        moved.replace(path)
        store.label(one.id, "dog")
        assert counts(store) == (0, 0, 1)


def test_format_1_opens_whole(tmp_path):
    with Store(str(shutil.copy(FORMAT_1, tmp_path))) as store:
        assert [(row.label, row.fair, store.image(row.id)) for row in store.labelled()] == [
            ("dog", True, b"1"),
            ("cat", False, b"2"),
        ]
        assert [(store.image(item.id), item.reason) for item in store.queue(9)] == [
            (b"3", "audit"),
            (b"4", "review"),
        ]
        assert (counts(store), store.stops()) == ((1, 1, 2), {("m", 1): "Stopped."})
        assert [rate.count for rate in status(store).versions[0].rates] == [1, 1]


def test_what_is_no_store_is_refused_and_left_alone(tmp_path):
    newer, text, foreign = (tmp_path / name for name in ("newer.db", "labels.csv", "foreign.db"))
    text.write_text("file,label\n" * 99)
    shutil.copy(FORMAT_1, newer)
    for path, statement in (
        (newer, "UPDATE ap2_format SET version_num = '99'"),
        (foreign, "CREATE TABLE t (x)"),
    ):
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(statement)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert [is_store(str(path)) for path in (newer, text, tmp_path)] == [True, False, False]
    for path, create, words in (
        (newer, True, "format 99, which is too new"),
        (text, True, "not a database"),
        (foreign, False, "is no store"),
        (tmp_path, True, "unable to open"),
        (tmp_path / "missing.db", False, "No such file"),
        (tmp_path / "missing/review.db", True, "No such file"),
    ):
        with pytest.raises(Ap2Error, match=words):
            Store(str(path), create=create)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ap2:hunter2@{}/store",
        f"postgres://ap2:{PASSWORD}@{{}}/missing",
        "postgresql://ap2@{}/store?password=hunter2",
        "postgresql://{}/store?password=a@hunter2",
        "postgresql://ap2:a@hunter2@{}/store",
        "postgresql://ap2:1/hunter2@{}/store",
        "postgresql://ap2:hunter2",
        "postgresql:/ap2:hunter2@{}/store",
        "mysql://ap2:hunter2@{}/store",
        "user=ap2 password=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, postgresql):
    url = url.format(f"127.0.0.1:{postgresql.port}")
    with pytest.raises(Ap2Error) as refusal:
        Store(url, create=True)
    assert is_store(url)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value)) + shown(url)


def test_a_bundle_that_takes_a_deleted_versions_number_starts_afresh(store):
    late = entry("late")
    store.add([late], *NO_LIMITS)
    label_all(store, [entry(i) for i in range(8)], "dog")
    assert status(store).versions[0].stopped
    store.add([entry("next", digest="second")], *NO_LIMITS)
    store.label(late.id, "dog")
    (version,) = status(store).versions
    assert (version.stopped, version.unchecked, version.rates) == (None, True, [])
    assert len(store.labelled()) == 9 and store.broken_at("m")
