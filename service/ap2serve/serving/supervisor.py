"""Keeps `--workers` processes serving, and adds up their metrics. Its main loop never waits for a worker.

uvicorn's supervisor and gunicorn both stop every worker when one replacement cannot start.
"""

import logging
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ap2serve.errors import Ap2Error
from ap2serve.serving.logs import log
from ap2serve.serving.readings import Reading, merged
from ap2serve.serving.settings import Settings
from ap2serve.serving.worker import Heartbeat, ServedModels, SupervisorChannel

SILENCE_S = 60  # loading a large model can hold a worker's interpreter for many seconds
_ROUND_S = 0.1
_MAX_PAUSE_S = 30  # between attempts to replace a worker


class _Worker:
    def __init__(self, work: Callable[[SupervisorChannel], None], others: ServedModels | None) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, their_end = context.Pipe()
        self.process = context.Process(target=work, args=(SupervisorChannel(their_end, others),))
        with their_end:
            self.process.start()
        self.heartbeat: Heartbeat | None = None  # the latest; None until the worker is ready
        self.started_at, self.silent_s = time.monotonic(), 0.0
        self.dismissed = False

    def dismiss(self) -> None:
        """It finishes its requests first."""
        if not self.dismissed:
            self.dismissed = True
            self.process.terminate()

    def trouble(self) -> str | None:
        """Why the worker must be replaced, if it must. Asked once a round."""
        if (code := self.process.exitcode) is not None:
            return f"It exited with status {code}." if code >= 0 else f"Signal {-code} ended it."
        self.silent_s += _ROUND_S  # not by the clock, or pausing the whole server would end every worker
        if self.silent_s > SILENCE_S:
            return f"It did not answer for {SILENCE_S} s."
        return self.heartbeat.problem if self.heartbeat else None


class Supervisor:
    def __init__(self, settings: Settings, work: Callable[[SupervisorChannel], None]) -> None:
        self._settings, self._work = settings, work
        self._workers: list[_Worker] = []
        self._retired = Reading([], {})
        self._lock = threading.Lock()  # so that a scrape counts a worker as present or as retired, never both
        self._served: ServedModels | None = None  # None until all of the first workers are ready
        self._pause_s = self._start_at = self._restart_asked_at = 0.0
        self._stopping = False

    def run(self, on_stop: Callable[[], None]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        if os.name == "posix":
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_restart_asked_at", time.monotonic()))
        try:
            while not self._stopping:
                self._tend()
                time.sleep(_ROUND_S)
        finally:
            on_stop()
            self._stop_workers()

    def _tend(self) -> None:
        troubles = {worker: trouble for worker in self._workers if (trouble := worker.trouble())}
        ready = {worker: worker.heartbeat for worker in self._workers if worker.heartbeat}
        healthy = [heartbeat for worker, heartbeat in ready.items() if worker not in troubles]
        if ready and (self._served or len(ready) == self._settings.workers):
            self._served = [*healthy, *ready.values()][0].served
        if self._served and not healthy:  # there is nobody left to disagree with
            self._served = self._served._replace(versions=frozenset())
        for worker, trouble in troubles.items():
            if self._stopping:  # Ctrl-C reaches the workers too
                return
            if worker.dismissed:
                log(logging.INFO, "worker restarted", pid=worker.process.pid)
            else:
                log(logging.ERROR, "worker lost", pid=worker.process.pid, cause=trouble)
            self._retire(worker)
            if not worker.heartbeat and not (self._served and healthy):
                raise Ap2Error("A worker could not start. The log above has the cause.")
        if len(healthy) == self._settings.workers and self._workers[0].started_at < self._restart_asked_at:
            self._workers[0].dismiss()  # the oldest, and only while all the others serve
        while len(self._workers) < self._settings.workers and time.monotonic() >= self._start_at:
            try:
                self._workers.append(worker := _Worker(self._work, self._served))
                threading.Thread(target=self._answer_reports, args=(worker,), daemon=True).start()
            except OSError as error:  # no memory or process to spare; those that run must go on
                log(logging.ERROR, "worker not started", cause=error.strerror)
                self._start_at = time.monotonic() + _MAX_PAUSE_S

    def _retire(self, worker: _Worker) -> None:
        worker.process.kill()
        with self._lock:
            self._workers.remove(worker)
            if worker.heartbeat:
                self._retired = merged([self._retired, worker.heartbeat.reading.lasting()])
        now = time.monotonic()
        if worker.heartbeat and now - worker.started_at > _MAX_PAUSE_S:
            self._pause_s = 0
        self._start_at, self._pause_s = now + self._pause_s, min(2 * self._pause_s or 1, _MAX_PAUSE_S)

    def _answer_reports(self, worker: _Worker) -> None:
        with suppress(EOFError, OSError):
            while True:
                (worker.heartbeat, scrape), worker.silent_s = worker.pipe.recv(), 0
                with self._lock:
                    latest = {one: one.heartbeat for one in self._workers.copy() if one.heartbeat}
                    readings = [*(heartbeat.reading for heartbeat in latest.values()), self._retired]
                depths = (heartbeat.queue_depth for one, heartbeat in latest.items() if one is not worker)
                worker.pipe.send((min(depths, default=math.inf), readings if scrape else []))

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
            if os.name == "posix" and worker.process.pid and worker.process.is_alive():
                os.kill(worker.process.pid, signal.SIGCONT)  # a stopped process would never see it
        end = time.monotonic() + self._settings.stop_s
        for worker in self._workers:
            worker.process.join(max(0, end - time.monotonic()))
            worker.process.kill()
