"""Stores with chosen contents, and a real PostgreSQL server."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import psycopg

from ap2serve.review.records import Entry
from ap2serve.review.store import Store

NO_LIMITS = (float("inf"), 1e12)
PASSWORD = "hunter2%40"  # as a URL spells it
_TICKS = itertools.count()


def entry(data, promises=(("max_error", 0.02),), **changes):
    """An accepted audit that the model took for a cat, unless `changes` say otherwise."""
    data = data if isinstance(data, bytes) else str(data).encode()
    id, classes = sha256(data).hexdigest()[:32], ["cat", "dog"]
    answer = "cat", classes, None, json.dumps(dict(promises)), True
    now = time.time() + next(_TICKS) * 1e-6
    return Entry(id, "m", 1, "first", classes, f"{id[:8]}.png", data, *answer, True, True, now)._replace(
        **changes
    )


def filled_store(location, rows, **changes):
    """`rows` are (the file's bytes, its true label, whether it is a fair sample). The model was always right."""
    changes.setdefault("classes", sorted({label for _, label, _ in rows}))
    entries = [
        entry(data, answer=label, audit=fair, fair=fair, accepted=fair, **changes)
        for data, label, fair in rows
    ]
    with Store(str(location), create=True) as store:
        store.add(entries, *NO_LIMITS)
        for one in entries:
            store.label(one.id, one.answer)
    return location


def postgresql_programs():
    """Debian keeps them off the path."""
    found = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    return found and Path(found).resolve().parent


class Postgresql:
    def __init__(self, folder):
        self._folder, self._names = Path(folder), itertools.count()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self._folder / "password").write_text(PASSWORD.replace("%40", "@"))
        if self._user:
            shutil.chown(folder, self._user)
        self._run(
            "initdb",
            "--username=ap2",
            "--pwfile=password",
            "--auth=md5",
            "--no-sync",
            "--no-locale",
            "-EUTF8",
        )
        self.start()

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--log=log", f"--options={options}")

    def stop(self):
        """As in a crash: with no checkpoint."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def new_database(self):
        server, name = f"postgresql://ap2:{PASSWORD}@127.0.0.1:{self.port}", f"store{next(self._names)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [postgresql_programs() / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running_postgresql():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # which any user can enter
        server = Postgresql(folder)
        try:
            yield server
        finally:
            server.stop()
