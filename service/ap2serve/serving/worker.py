"""A worker's side of its pipe to the supervisor."""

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

_HEARTBEAT_S = 1
_REBALANCE_S = 0.05  # between clients that are sent away, so that the last one has landed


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
    def __init__(self, pipe: Connection, others: ServedModels | None) -> None:
        self.others = others  # None for the first workers
        self.heartbeat: Callable[[], Heartbeat] | None = None  # set when the worker is ready
        self._shortest_other_queue = math.inf  # as of the last report
        self._pipe, self._sent_away_at = pipe, 0.0

    def open(self, stop_s: float) -> None:
        """Called in the worker, before it loads anything."""
        self._reporting = threading.Lock()
        threading.Thread(target=self._beat, args=(stop_s,), name="ap2-heartbeat", daemon=True).start()

    def report(self, *, scrape: bool = False) -> list[Reading]:
        """For a `scrape`, gives the latest readings of all workers, past and present."""
        with self._reporting:
            self._pipe.send((self.heartbeat() if self.heartbeat else None, scrape))
            self._shortest_other_queue, readings = self._pipe.recv()
        return list(readings)

    def sends_client_away(self, queue_depth: int) -> bool:
        """True now and then, while another worker has far less to do than this one."""
        now = time.monotonic()
        if queue_depth <= 2 * self._shortest_other_queue or now - self._sent_away_at < _REBALANCE_S:
            return False
        self._sent_away_at = now
        return True

    def _beat(self, stop_s: float) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.report()
                time.sleep(_HEARTBEAT_S)
        log(logging.ERROR, "the supervisor is gone, so this worker stops", pid=os.getpid())
        signal.raise_signal(signal.SIGTERM)
        time.sleep(stop_s)
        os._exit(1)
