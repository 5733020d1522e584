"""The time that a request has."""

import asyncio

from ap2serve.errors import Ap2Error


class DeadlineError(Ap2Error):
    code = "deadline_exceeded"
    status = 504


class Deadline:
    """Work under `timeout` is cancelled when the time is up, or when `end` is called."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.timeout = asyncio.timeout(seconds)
        self._reason: Ap2Error | None = None

    def end(self, reason: Ap2Error) -> None:
        if not self.timeout.expired():
            self._reason = reason
            self.timeout.reschedule(0)

    def error(self) -> Ap2Error:
        advice = "Ask for less, or allow more time with --timeout-s."
        return self._reason or DeadlineError(f"There was no answer within {self.seconds:g} s. {advice}")
