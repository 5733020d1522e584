"""The life of a request that brings work: its body, its deadline, and its client going away."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from ap2serve.errors import LimitError
from ap2serve.http.errors import RequestError
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.serving.deadlines import Deadline, OverloadError
from ap2serve.serving.service import Service

# All bodies together may hold this many times the limit of one. Small ones are never refused for that.
_BODIES_HELD = 4
_SMALL_BODY_BYTES = 65_536
# Most requests are answered sooner, and so never pay for the task that watches the connection.
_WATCH_AFTER_S = 0.05


def service_of(request: Request) -> Service:
    service: Service = request.scope["ap2.service"]
    return service


class Exchange:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.service = service_of(request)
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.body = b""
        self.deadline = Deadline(self._timeout_s())
        self._held_bytes = 0
        self._watching: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def run(self, handle: Callable[["Exchange"], Awaitable[Response]]) -> Response:
        """Reads the body and calls `handle`, which is cancelled if time runs out or the client leaves."""
        self.service.pipeline.check_room()
        deadline = self.deadline
        try:
            async with deadline.timeout:
                self.body = await self._read_body()
                self._watching = asyncio.get_running_loop().call_later(_WATCH_AFTER_S, self._watch, deadline)
                return await handle(self)
        except TimeoutError:
            if self._watching:
                raise deadline.error() from None
            message = f"The body did not arrive in {deadline.seconds:g} s."
            raise RequestError(message, status=408, code="upload_timeout") from None
        finally:
            self.service.held_body_bytes -= self._held_bytes
            if self._watching:
                self._watching.cancel()
                self._watching = None  # the task refers back to us, and the cycle would keep the body alive

    def record(self, model: Model, options: Options, answers: Answers) -> None:
        """Counts an answered request in the metrics, and describes it in the log."""
        scope, name = self.request.scope, model.name
        images = self.service.metrics.observe_request(model, options, answers, scope["ap2.started"])
        scope["ap2.notes"].update(model=name, version=model.version, method=options.method, images=images)

    def _timeout_s(self) -> float:
        limit, asked = self.service.settings.timeout_s, self.headers.get(b"x-timeout-s")
        try:
            seconds = float(asked) if asked else limit
        except ValueError:
            seconds = math.nan
        if not seconds > 0:
            raise RequestError("The header X-Timeout-S must be a number of seconds above 0, such as 2.5.")
        return min(seconds, limit)

    async def _read_body(self) -> bytes:
        if self.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            advice = "Compressed bodies are not read. Send the body without a Content-Encoding."
            raise RequestError(advice, status=415, code="unsupported_encoding")
        self._check_size(int(self.headers.get(b"content-length", 0)))
        chunks = []
        while (message := await self.request.receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            self._held_bytes += len(chunks[-1])
            self.service.held_body_bytes += len(chunks[-1])
            self._check_size(self._held_bytes)
            if not message.get("more_body"):
                return b"".join(chunks)
            if self._held_bytes > _SMALL_BODY_BYTES:
                await self.service.large_reads.wait_for_turn()
        raise _gone()

    def _check_size(self, size: int) -> None:
        settings = self.service.settings
        if size > settings.max_body_bytes:
            raise LimitError(
                f"The body is over the limit of {settings.max_body_mb:g} MB. "
                "Send fewer or smaller images, or raise --max-body-mb.",
                code="body_too_large",
            )
        others = self.service.held_body_bytes - self._held_bytes
        if size > _SMALL_BODY_BYTES and others + size > _BODIES_HELD * settings.max_body_bytes:
            raise OverloadError("Too many large uploads are in progress. Try again shortly.")

    def _watch(self, deadline: Deadline) -> None:
        async def expire_on_disconnect() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            deadline.end(_gone())

        self._watching = asyncio.create_task(expire_on_disconnect())


def _gone() -> RequestError:
    """Nobody reads this reply; it gives the log and the metrics a status."""
    return RequestError("The client closed the connection.", status=499, code="client_gone")
