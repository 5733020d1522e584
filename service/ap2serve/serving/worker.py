"""A worker's side of its link with the supervisor."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from ap2serve.serving.logs import log
from ap2serve.serving.readings import Reading


class Served(NamedTuple):
    """What a new worker must agree on with those that are running."""

    default: str | None
    versions: frozenset[tuple[str, int]]


class Report(NamedTuple):
    served: Served
    reading: Reading
    problem: str | None


class Link:
    def __init__(self, polls: Connection, scrapes: Connection, others: Served | None) -> None:
        self.others = others  # None for the first workers
        self.report: Callable[[], Report] | None = None  # set when the worker is ready
        self._polls, self._scrapes = polls, scrapes

    def open(self, stop_s: float) -> None:
        """Called in the worker, before it loads anything."""
        self._scraping = threading.Lock()
        threading.Thread(target=self._answer_polls, args=(stop_s,), name="ap2-link", daemon=True).start()

    def all_readings(self) -> Reading | None:
        """Of all workers, past and present. None if the supervisor is gone."""
        with self._scraping, suppress(EOFError, OSError):
            self._scrapes.send(None)
            reading: Reading = self._scrapes.recv()
            return reading
        return None

    def _answer_polls(self, stop_s: float) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._polls.recv()
                self._polls.send(self.report() if self.report else None)
        log(logging.ERROR, "the supervisor is gone, so this worker stops", pid=os.getpid())
        signal.raise_signal(signal.SIGTERM)
        time.sleep(stop_s)
        os._exit(1)
