"""What a store costs, how its queue scales, when audits stop a model, and what a kill loses.

All on loopback, with a PostgreSQL server of its own. Linux only: it reads /proc.
"""

import functools
import http.client
import itertools
import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import numpy as np

from ap2serve import Predictor
from ap2serve.review import audits
from ap2serve.review.database import Database
from ap2serve.review.store import Store
from benchmarks.speed.report import print_hardware, print_header, print_row, verdict
from tests.serve.helpers import SAMPLES, serving
from tests.serve.review.stores import NO_LIMITS, entry, running_postgresql

REVIEWED, PROMISED, RUNS, KILLS = 0.15, 0.02, 1000, 20
SERIALS = itertools.count()


def fresh(image):
    """The same picture in a file that no store has seen."""
    return image + b"%d" % next(SERIALS)


def ask(connection, method, path, body):
    connection.request(method, path, body)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def processor_s(pid):
    """Of a process and its children."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(processor_s, children))


def cost(new_stores, postgresql, model, photos, max_error, rounds=9, requests=400):
    files = [path.read_bytes() for path in random.Random(0).sample(sorted(photos.rglob("*.jpg")), 300)]
    answers = Predictor.load(model, threads=1).predict(files, max_error=max_error).predictions
    reviewed = np.array([answer.decision == "review" for answer in answers])
    weights = np.where(reviewed, REVIEWED / reviewed.sum(), (1 - REVIEWED) / (~reviewed).sum())
    mix = random.Random(0).choices(files, weights, k=requests)

    def send(port, images):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        assert all(ask(connection, "POST", "/predict", fresh(image))[0] == 200 for image in images)

    def one_round(server):
        def used():
            return np.array([processor_s(server.process.pid), processor_s(postgresql.pid())])

        before, start = used(), time.perf_counter()
        list(pool.map(functools.partial(send, server.port), (mix[i::8] for i in range(8))))
        seconds = time.perf_counter() - start
        time.sleep(0.3)  # for the last write
        return requests / seconds, *(used() - before) / requests * 1000

    stores, flags = new_stores(), ("--models", model, "--max-error", max_error)
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        variables = [{}, *({"AP2_STORE": location} for location in stores.values())]
        servers = [stack.enter_context(serving(*flags, threads=None, **one)) for one in variables]
        figures = np.array([[one_round(server) for server in servers] for _ in range(rounds + 1)])[1:]
        kept = [one.metric("ap2_store_images") / one.metric("ap2_images_total") for one in servers[1:]]
    rate, ms, _ = np.median(figures[:, 0], 0)
    size = np.mean([len(image) for image in mix]) / 1e3
    yield (
        f"No store, photos of {size:.0f} KB",
        f"{rate:.0f} requests/s, each {ms:.1f} ms of processor",
        "",
        None,
    )
    ratios = np.median(figures[:, 1:, :2] / figures[:, :1, :2], 0)
    for name, share, (rate, ms) in zip(stores, kept, ratios, strict=True):
        measured = f"{rate - 1:+.1%} requests/s, {ms - 1:+.1%} of the server's processor time"
        yield f"{name}, which kept {share:.0%}", measured, "-10%", rate >= 0.9
    yield "PostgreSQL's own processor time", f"{np.median(figures[:, -1, 2]):.2f} ms a request", "", None


def fill(location, rows):
    """Of 17 rows 2 are audits, as with 2% audits and 15% reviews. The older half has labels."""
    with Store(location, create=True) as store:
        store.add([entry("first")], *NO_LIMITS)
    database = Database(location, create=False)
    with database.transaction(writes=True) as sql:
        sql(f"""INSERT INTO ap2_images (id, model, version, name, answer, short_list, promises, audit, fair, accepted,
                state, size, created, held_until)
            WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows})
            SELECT 'i' || n, 'm', 1, 'photo.jpg', 'cat', '["cat"]', '{{"max_error": 0.02}}', n % 17 < 2, n % 17 < 2,
                n % 17 < 2, CASE WHEN n < {rows // 2} THEN 2 WHEN n % 17 < 2 THEN 0 ELSE 1 END, 1, n, 0
            FROM numbers""")
    with database.transaction(writes=True) as sql:
        sql("""INSERT INTO ap2_checks (id, measure, model, class_name, version, event, promised, created)
            SELECT id, 'error', model, '', version, 0, 0.02, created FROM ap2_images WHERE audit AND state = 2""")
        if "://" in location:
            sql("ANALYZE")  # as autovacuum would have by now
    database.close()


def queue(new_stores):
    steps = {
        "list 20": lambda store: store.queue(20),
        "lease 3": lambda store: store.queue(3, "m", "reviewer"),
        "label": lambda store: store.label(store.queue(1)[0].id, "cat"),
        "status": lambda store: store.status({"m": [1]}),
        "add": lambda store: store.add([entry(fresh(b"-" * 40_000))], *NO_LIMITS),
    }
    for (name, small), large in zip(new_stores().items(), new_stores().values(), strict=True):
        fill(small, 100_000)
        fill(large, 1_000_000)
        with Store(small) as first, Store(large) as second:
            for what, step in steps.items():
                times = [[milliseconds(step, store) for store in (first, second)] for _ in range(101)]
                few, many = np.quantile(times, 0.1, 0)  # other programs only ever add time
                measured = f"{few:.2f} and {many:.2f} ms"
                yield f"{name}, {what}: 100,000 and 1,000,000 rows", measured, "alike", many <= 1.25 * few


def milliseconds(step, store):
    start = time.perf_counter()
    step(store)
    return (time.perf_counter() - start) * 1000


def stopped_after(errors, start=0):
    """As the store does, it tests the latest audits at every error."""
    for last in start + np.flatnonzero(errors[start:]):
        if audits.is_broken(errors[last::-1][: audits.TESTED_AUDITS], PROMISED):
            return last + 1 - start
    return np.inf


def stops():
    rng = np.random.default_rng(0)
    sound = rng.random((RUNS, 10_000)) < PROMISED
    share = np.isfinite([stopped_after(run) for run in sound]).mean()
    yield (
        "Sound, at exactly 2%: stopped within 10,000 audits",
        f"{share:.1%} of {RUNS} runs",
        "5%",
        share <= 0.05,
    )
    for rate, before in ((0.1, 0), (0.1, 10_000), (0.04, 10_000), (0.47, 10_000)):
        runs = np.hstack([sound[:, :before], rng.random((RUNS, 5000)) < rate])
        median, late = np.quantile([stopped_after(run, before) for run in runs], (0.5, 0.9), method="higher")
        target = ("150", median <= 150) if rate == 0.1 else ("", None)
        measured = f"median {median:.0f}, 9 in 10 within {late:.0f}"
        yield f"Audits until a stop at {rate:.0%}, after {before:,} sound ones", measured, *target
    interval, totals = functools.cache(audits.interval), sound.cumsum(1)
    looks = [[interval(int(run[n - 1]), n) for n in range(10, 10_001, 10)] for run in totals]
    share = np.mean([any(not low <= PROMISED <= high for low, high in run) for run in looks])
    yield "An interval misses the rate at any of 1,000 looks", f"{share:.1%} of runs", "5%", share <= 0.05


def kills(new_stores, postgresql):
    for name, location in new_stores().items():
        labels, unwritten_s = {}, [0]
        for number in range(KILLS):
            answered = {}
            with serving("--audit-share", 1, AP2_STORE=location) as server, ThreadPoolExecutor(4) as pool:
                known = len(labels)
                clients = [pool.submit(work, server.port, answered, labels, i > 0) for i in range(4)]
                end = time.monotonic() + 30
                while len(labels) < known + 20 and time.monotonic() < end:
                    time.sleep(0.02)
                time.sleep(random.random() / 2)
                killed_at = time.monotonic()
                if crashes := "://" in location and number % 2:
                    postgresql.stop()
                server.process.kill()
                for client in clients:
                    client.result()
            if crashes:
                postgresql.start()
            with Store(location) as store:
                found = {row.id: row.label for row in store.labelled()}
                stored = found.keys() | {item.id for item in store.queue(10**6)}
            unwritten_s += [killed_at - at for id, at in answered.items() if id not in stored]
        lost = len(labels.items() - found.items())
        yield (
            f"{name}, labels lost in {KILLS} kills",
            f"{lost} of {len(labels):,}",
            "0",
            bool(labels) and not lost,
        )
        yield f"{name}, the oldest image that a kill lost", f"{max(unwritten_s):.2f} s", "", None


def work(port, answered, labels, is_reviewer):
    """Until the server is killed."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    with suppress(OSError, http.client.HTTPException):
        while True:
            id = ask(connection, "POST", "/predict", fresh(SAMPLES[0]))[1]["predictions"][0]["id"]
            answered[id], label = time.monotonic(), random.choice(["Bag", "Coat", "Dress"])
            if (
                is_reviewer
                and ask(connection, "PUT", f"/review/{id}", json.dumps({"label": label}))[0] == 200
            ):
                labels[id] = label


@click.command()
@click.option("--photos", type=Path, help="For `cost`: a folder with at least 300 JPEG files.")
@click.option("--model", default="model_zoo/pretrained/cifar10", help="It must accept some, and review some.")
@click.option("--max-error", default=0.05)
@click.argument("parts", nargs=-1, type=click.Choice(["cost", "queue", "stops", "kills"]))
def main(photos, model, max_error, parts):
    """Runs the PARTS, by default all. Exits with 1 if a target is missed."""
    if not photos and (not parts or "cost" in parts):
        raise click.UsageError("Give --photos, or name parts other than cost.")
    print_hardware()
    print_header("what", "measured", "target", "")
    missed = False
    with tempfile.TemporaryDirectory() as folder, running_postgresql() as postgresql:

        def new_stores():
            return {"SQLite": f"{folder}/{next(SERIALS)}.db", "PostgreSQL": postgresql.new_database()}

        measures = {
            "cost": cost(new_stores, postgresql, model, photos, max_error),
            "queue": queue(new_stores),
            "stops": stops(),
            "kills": kills(new_stores, postgresql),
        }
        for *cells, met in itertools.chain(*(measures[part] for part in parts or measures)):
            print_row(*cells, "" if met is None else verdict(met))
            missed |= met is not None and not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
