"""All that touches uvicorn's internals. If `check` fails with some release, stock uvicorn serves instead.

These must happen below ASGI: limits on a request's head, cheap shedding, and one packet for a reply.
"""

import asyncio
import re
import socket
import time
from contextlib import closing
from http import HTTPStatus
from operator import attrgetter
from typing import Any, cast

from starlette.responses import Response
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState
from uvicorn.supervisors import Multiprocess

from ap2serve.errors import Ap2Error
from ap2serve.http.errors import RequestError, error_response
from ap2serve.http.gateway import request_id_for
from ap2serve.serving.pipeline import queue_full
from ap2serve.serving.service import Service

MAX_HEAD_BYTES = 65_536

_WORK = re.compile(rb"/predict(?:\?|$)|(/v2/models/[^/?]+)(/versions/[^/?]+)?/infer(?:\?|$)")
_ROUTES = {None: "/predict", 1: "/v2/models/{model}/infer", 2: "/v2/models/{model}/versions/{version}/infer"}


def _reply(error: Ap2Error) -> tuple[bytes, bytes]:
    """An error reply on the wire, in two parts with room for one more header between them."""
    response = error_response(error)
    status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n".encode()
    return status + b"".join(
        b"%s: %s\r\n" % header for header in response.raw_headers
    ), b"\r\n" + response.body


_SHED_HEAD, _SHED_BODY = _reply(queue_full())


class Protocol(HttpToolsProtocol):
    """uvicorn alone would buffer an endless header, and wait for ever for an unfinished one."""

    _heads = 0  # complete ones, on this connection
    _head_bytes: int | None = 0  # None while a body arrives
    _head_timer: asyncio.TimerHandle | None = None
    _was_shed = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport, self.loop)))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        heads, head_bytes = self._heads, self._head_bytes
        super().data_received(data)
        self._await_head()
        if head_bytes is not None and self._heads == heads:  # all of `data` was head
            self._head_bytes = head_bytes + len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                message = f"The URL and headers are over {MAX_HEAD_BYTES} bytes. Send images in the body."
                self._refuse(RequestError(message, status=431, code="headers_too_large"))

    def on_headers_complete(self) -> None:
        self._heads += 1
        self._head_bytes = None
        self._stop_timer()
        self._was_shed = self._shed()
        if not self._was_shed:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._was_shed:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self._was_shed:
            super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(RequestError("The request is not valid HTTP/1.1. Look for unescaped spaces in the URL."))

    def _shed(self) -> bool:
        """Refuses work without starting a task. Through ASGI, refusals alone could take all of the event loop."""
        service: Service = self.app_state["service"]
        work = _WORK.match(self.url)
        if not work or service.pipeline.expect() or not self._is_plain_post():
            return False
        request_id = request_id_for(dict(self.headers))
        self.transport.writelines((_SHED_HEAD, b"x-request-id: %s\r\n" % request_id, _SHED_BODY))
        service.metrics.requests(_ROUTES[work.lastindex], 503).inc()
        service.metrics.errors("overloaded").inc()
        return True

    def _is_plain_post(self) -> bool:
        """Anything unusual is left to uvicorn, and is refused by the application."""
        return (
            self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and self.parser.should_keep_alive()
            and self._is_between_requests()
            and not (self.expect_100_continue or self.flow.write_paused)
            and time.monotonic() < self.deadline
        )

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _refuse(self, error: RequestError) -> None:
        self.transport.write(b"connection: close\r\n".join(_reply(error)))
        self.transport.close()

    def _await_head(self) -> None:
        if self._head_timer is None and self._is_between_requests():
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None


class Supervisor(Multiprocess):
    def terminate_all(self) -> None:
        super().terminate_all()
        for listener in self.sockets:  # or it would go on queueing connections that no worker takes
            listener.close()


async def check() -> None:
    """Raises unless a request gets through `Protocol`, and all that it reads of its parent is there."""
    config = Config(Response(b"well"), ws="none", log_config=None, access_log=False)
    protocol = Protocol(config, ServerState(), {"service": None})
    ours, theirs = socket.socketpair()
    await protocol.loop.connect_accepted_socket(lambda: protocol, ours)
    reader, writer = await asyncio.open_connection(sock=theirs)
    with closing(writer), closing(protocol.transport):
        writer.write(b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n.")
        await asyncio.wait_for(reader.readuntil(b"well"), 10)
        attrgetter("expect_100_continue", "flow.write_paused", "deadline", "timeout_keep_alive")(protocol)


class _JoiningTransport:
    """uvicorn writes a reply's head and body apart, and each write wakes the client. This joins the two."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._held: bytes | None = None
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._held = data
            self._loop.call_soon(self._flush)  # in case no second write comes
        else:
            self._flush(data)

    def writelines(self, parts: tuple[bytes, ...]) -> None:
        self._flush()
        self._transport.writelines(parts)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self, more: bytes = b"") -> None:
        held, self._held = self._held, None
        if held is not None and not self._transport.is_closing():
            self._transport.writelines((held, more))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
