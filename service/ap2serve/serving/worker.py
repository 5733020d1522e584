"""A worker's side of its pipes to the supervisor."""

import logging
import math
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


class ServedModels(NamedTuple):
    """What a new worker must agree on with those that are running."""

    default: str | None
    versions: frozenset[tuple[str, int]]


class Heartbeat(NamedTuple):
    served: ServedModels
    reading: Reading
    problem: str | None
    queue_depth: int


class SupervisorChannel:
    def __init__(self, polls: Connection, scrapes: Connection, others: ServedModels | None) -> None:
        self.others = others  # None for the first workers
        self.heartbeat: Callable[[], Heartbeat] | None = None  # set when the worker is ready
        self.shortest_other_queue = math.inf  # as of the last poll
        self._polls, self._scrapes = polls, scrapes

    def open(self, stop_s: float) -> None:
        """Called in the worker, before it loads anything."""
        self._scraping = threading.Lock()
        threading.Thread(target=self._answer_polls, args=(stop_s,), name="ap2-heartbeat", daemon=True).start()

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
                self.shortest_other_queue = self._polls.recv()
                self._polls.send(self.heartbeat() if self.heartbeat else None)
        log(logging.ERROR, "the supervisor is gone, so this worker stops", pid=os.getpid())
        signal.raise_signal(signal.SIGTERM)
        time.sleep(stop_s)
        os._exit(1)
