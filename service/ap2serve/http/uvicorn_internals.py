"""All that touches uvicorn's internals. If `check` fails with some release, stock uvicorn serves instead.

These must happen below ASGI: limits on connections and on a request's head, the body of a request that
offers an upgrade, cheap shedding, and one packet for a reply.
"""

import asyncio
import os
import re
import socket
import time
from contextlib import closing
from http import HTTPStatus
from operator import attrgetter
from typing import Any, cast

import httptools
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from ap2serve.errors import Ap2Error
from ap2serve.http.errors import RequestError, error_response
from ap2serve.http.gateway import request_id_for
from ap2serve.serving.deadlines import OverloadError
from ap2serve.serving.pipeline import queue_full
from ap2serve.serving.service import Service

MAX_HEAD_BYTES = 65_536
_SPARE_FILES = 128  # for loading models, and for the connections of one round of accepting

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
    _skipped = False  # the current request was shed, or is to be parsed again
    _active_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport, self.loop)))
        self._active_at = time.monotonic()
        self._await_head()
        if os.name == "posix" and len(self.connections) > os.sysconf("SC_OPEN_MAX") - _SPARE_FILES > 0:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        heads, head_bytes = self._heads, self._head_bytes
        self._active_at = time.monotonic()
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse(
                RequestError("The request is not valid HTTP/1.1. Look for unescaped spaces in the URL.")
            )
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
        self._skipped = self.parser.should_upgrade() or self._shed()
        if not self._skipped:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._skipped:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self._skipped:
            super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        """httptools skips the body of a request with `Upgrade`, so it gets that request again without."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                fields = [b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade"]
                if len(fields) == len(self.headers):  # CONNECT
                    raise httptools.HttpParserError from None
                method, version = self.parser.get_method(), self.parser.get_http_version().encode()
                head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(fields))
                data, self.parser = head + data[upgrade.args[0] :], httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _make_room(self) -> None:
        """Closes the connection that has been idle longest, so that probes and new clients still get in."""
        others = cast(set[Protocol], self.connections)
        idle = min((other for other in others if other._is_between_requests()), key=attrgetter("_active_at"))
        others.discard(idle)
        idle._refuse(OverloadError("The server has too many connections. Try again shortly."))

    def _shed(self) -> bool:
        """Refuses work without starting a task. Through ASGI, refusals alone could take all of the event loop."""
        service: Service = self.app_state["service"]
        work = _WORK.match(self.url) or _WORK.match(self.url.removeprefix(self.app_state["prefix"]))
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
            and all(name != b"origin" for name, _ in self.headers)  # a browser needs the CORS headers
            and not (self.expect_100_continue or self.flow.write_paused)
            and time.monotonic() < self.deadline
        )

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _refuse(self, error: Ap2Error) -> None:
        self.transport.write(b"connection: close\r\n".join(_reply(error)))
        self.transport.close()

    def _await_head(self) -> None:
        if self._head_timer is None and self._is_between_requests():
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None


async def check() -> None:
    """Raises unless a request gets through `Protocol`, and all that it reads of its parent is there."""

    async def echo(scope: Scope, receive: Receive, send: Send) -> None:
        await Response(await Request(scope, receive).body())(scope, receive, send)

    config = Config(echo, ws="none", log_config=None, access_log=False)
    protocol = Protocol(config, ServerState(), {"service": None, "prefix": b""})
    attrgetter("connections", "deadline", "expect_100_continue", "timeout_keep_alive")(protocol)
    ours, theirs = socket.socketpair()
    await protocol.loop.connect_accepted_socket(lambda: protocol, ours)
    reader, writer = await asyncio.open_connection(sock=theirs)
    with closing(writer), closing(protocol.transport):
        writer.write(
            b"POST / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 4\r\n\r\nwell"
        )
        await asyncio.wait_for(reader.readuntil(b"well"), 10)
        attrgetter("flow.write_paused", "cycle.response_complete")(protocol)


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
