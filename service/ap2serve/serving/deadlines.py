"""The time that a request has, and refusing it as soon as that is seen not to be enough."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable

from ap2serve.errors import Ap2Error

_REVIEW_S = 0.1
# A line's pace is taken over the last `_WINDOW_S`, and only trusted once it rests on this much.
_WINDOW_S, _LEAST_S, _LEAST_STEPS = 3.0, 0.25, 4
# A newcomer needs time to spare, and a request that waits gets the benefit of the doubt. So an unsteady
# pace seldom turns away one that was let in.
_MARGIN = 1.25


class OverloadError(Ap2Error):
    """The server has no room just now."""

    code = "overloaded"
    status = 503


class DeadlineError(Ap2Error):
    code = "deadline_exceeded"
    status = 504


class Deadline:
    """Work under `timeout` is cancelled when the time is up, or when `end` is called."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, time.perf_counter()
        self.timeout = asyncio.timeout(seconds)
        self._reason: Ap2Error | None = None

    def left_s(self) -> float:
        return self.started + self.seconds - time.perf_counter()

    def end(self, reason: Ap2Error) -> None:
        if not self.timeout.expired():
            self._reason = reason
            self.timeout.reschedule(0)

    def error(self) -> Ap2Error:
        # Not kept: its traceback will refer to us, and the cycle would keep the request's body alive.
        reason, self._reason = self._reason, None
        return reason or _too_long(f"There was no answer within {self.seconds:g} s.")


class _Line:
    """Requests for one kind of work, oldest first, and the pace at which their images get done."""

    def __init__(self) -> None:
        self.images_left: dict[Deadline, int] = {}
        self._steps: deque[tuple[float, int]] = deque()  # when, and the images done by then

    def advance(self, images: int) -> None:
        steps, now = self._steps, time.monotonic()
        steps.append((now, images + (steps[-1][1] if steps else 0)))
        while len(steps) > _LEAST_STEPS and now - steps[1][0] > _WINDOW_S:
            steps.popleft()

    def seconds_an_image(self) -> float:
        """0 while it is unknown."""
        if len(self._steps) < _LEAST_STEPS:
            return 0
        (began, before), (ended, after) = self._steps[0], self._steps[-1]
        return (ended - began) / (after - before) if ended - began >= _LEAST_S else 0


class Forecast:
    """Foresees when each request will be answered, from how fast requests like it are answered just now.

    That covers whatever is slowest: decoding, the model, or other work on the same cores. A line is
    forgotten when it empties, so an old measurement never turns anyone away.
    """

    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}
        self._kinds: dict[Deadline, Hashable] = {}
        self._reviewing = False

    def enter(self, request: Deadline, kind: Hashable, images: int) -> None:
        """Puts a request in the line for `kind`, out of any other. Raises if it would be late there."""
        if self._kinds.get(request) == kind:
            return
        self.leave(request)
        line = self._lines.get(kind) or _Line()
        if pace := line.seconds_an_image():
            ahead = min(sum(line.images_left.values()), images * len(line.images_left))
            if (ahead + images) * pace > request.left_s():
                raise _refusal(request, images * pace, ahead * pace)
        self._lines[kind], self._kinds[request], line.images_left[request] = line, kind, images
        if not self._reviewing:
            self._review()

    def advance(self, request: Deadline, images: int) -> None:
        line = self._lines[self._kinds[request]]
        line.images_left[request] -= images
        line.advance(images)

    def leave(self, request: Deadline) -> None:
        if (kind := self._kinds.pop(request, None)) is not None:
            del self._lines[kind].images_left[request]
            if not self._lines[kind].images_left:
                del self._lines[kind]

    def _review(self) -> None:
        """A burst arrives before its pace is known, and a pace can drop."""
        for line in self._lines.values():
            pace, requests, images_ahead = line.seconds_an_image(), 0, 0
            for request, images in line.images_left.items():
                # Long requests take turns, so none waits for more of another's images than it has itself.
                ahead = min(images_ahead, images * requests)
                # One that is next, with a single image, is most likely under way.
                if pace and ahead + images > 1 and (ahead + images) * pace > _MARGIN * request.left_s():
                    request.end(_refusal(request, images * pace, ahead * pace))
                else:
                    requests, images_ahead = requests + 1, images_ahead + images
        self._reviewing = bool(self._lines)
        if self._reviewing:
            asyncio.get_running_loop().call_later(_REVIEW_S, self._review)


def _refusal(request: Deadline, own_s: float, wait_s: float) -> Ap2Error:
    cause = f"The request would take about {own_s + wait_s:.2g} s more, and its deadline is {request.seconds:g} s."
    if own_s > request.seconds:  # trying again would not help
        return _too_long(cause)
    return OverloadError(f"{cause} The server is busy: try again shortly, or add replicas.")


def _too_long(cause: str) -> DeadlineError:
    return DeadlineError(f"{cause} Ask for less, or allow more time with --timeout-s.")
