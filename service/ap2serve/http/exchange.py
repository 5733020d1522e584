"""The life of a request that brings work: its body, its deadline, and its client going away."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.requests import Request

from ap2serve.http.errors import RequestError
from ap2serve.serving.admission import SMALL_BODY_BYTES
from ap2serve.serving.deadlines import Deadline
from ap2serve.serving.pipeline import InferRequest
from ap2serve.serving.service import Service

# Most requests are answered sooner, and so never pay for the task that watches the connection.
_WATCH_AFTER_S = 0.05


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


@asynccontextmanager
async def received(request: Request) -> AsyncIterator[tuple[bytes, Deadline]]:
    """Gives the body and the deadline. The block is cancelled if time runs out or the client leaves."""
    service, headers = service_of(request), dict(request.scope["headers"])
    deadline = Deadline(_timeout_s(headers.get(b"x-timeout-s"), service.settings.timeout_s))
    if headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
        advice = "Compressed bodies are not read. Send the body without a Content-Encoding."
        raise RequestError(advice, status=415, code="unsupported_encoding")
    watchers: list[asyncio.TimerHandle | asyncio.Task[None]] = []

    def watch() -> None:
        watchers.append(asyncio.create_task(_end_on_disconnect(request, deadline)))

    try:
        with service.admission.body(int(headers.get(b"content-length", 0))) as arrived:
            async with deadline.timeout:
                body = await _read_body(request, arrived)
                watchers.append(asyncio.get_running_loop().call_later(_WATCH_AFTER_S, watch))
                yield body, deadline
    except TimeoutError:
        if watchers:
            raise deadline.error() from None
        message = f"The body did not arrive in {deadline.seconds:g} s."
        raise RequestError(message, status=408, code="upload_timeout") from None
    finally:
        while watchers:
            watchers.pop().cancel()


def describe_in_log(request: Request, asked: InferRequest) -> None:
    model, fields = asked.model, request.scope["ap2.log"]
    fields.update(
        model=model.name, version=model.version, method=asked.options.method, images=len(asked.inputs)
    )


def _timeout_s(asked: bytes | None, limit: float) -> float:
    try:
        seconds = float(asked) if asked else limit
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise RequestError("The header X-Timeout-S must be a number of seconds above 0, such as 2.5.")
    return min(seconds, limit)


async def _read_body(request: Request, arrived: Callable[[int], int]) -> bytes:
    chunks = []
    while (message := await request.receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        total = arrived(len(chunks[-1]))
        if not message.get("more_body"):
            return b"".join(chunks)
        if total > SMALL_BODY_BYTES:
            await service_of(request).large_reads.wait_for_turn()
    raise _gone()


async def _end_on_disconnect(request: Request, deadline: Deadline) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    deadline.end(_gone())


def _gone() -> RequestError:
    """Nobody reads this reply; it gives the log and the metrics a status."""
    return RequestError("The client closed the connection.", status=499, code="client_gone")
