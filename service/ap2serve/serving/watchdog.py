"""Notices what only a new process cures: a thread that is stuck, or a GPU that is lost."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Work is told to stop at its request's deadline. A pass or a decoder that is under way gets this much longer.
GRACE_S = 30


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self._limit_s = timeout_s + GRACE_S
        self._busy_since: dict[threading.Thread, float] = {}
        self._failure: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one piece of the current thread's work."""
        thread = threading.current_thread()
        self._busy_since[thread] = time.monotonic()
        try:
            yield
        finally:
            del self._busy_since[thread]

    async def watch_event_loop(self) -> None:
        """A stuck loop answers no probe, but with several workers the others would answer for it."""
        while True:
            with self.watching():
                await asyncio.sleep(1)

    def fail(self, cause: str) -> None:
        """For good."""
        self._failure = cause

    def problem(self) -> str | None:
        for thread, since in self._busy_since.copy().items():
            if (seconds := time.monotonic() - since) > self._limit_s:
                return f"The thread {thread.name} has been stuck for {seconds:.0f} s."
        return self._failure
