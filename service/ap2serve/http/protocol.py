"""uvicorn's quick HTTP protocol, with the limits on connections and headers that it lacks.

It also reads the body of a request that offers an upgrade, as Java's client does, and sheds load cheaply.
None of that can be done above ASGI.
This file alone uses uvicorn's internals, and pyproject.toml pins the release for it.
"""

import asyncio
import os
import time
from http import HTTPStatus
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ap2serve.errors import Ap2Error
from ap2serve.http.errors import RequestError, error_response
from ap2serve.http.middleware import request_id_for, route_path, route_pattern
from ap2serve.serving.admission import QUEUE_FULL
from ap2serve.serving.deadlines import OverloadError

MAX_HEAD_BYTES = 65_536
_SPARE_FILES = 128  # for loading models, and for the connections of one round of accepting


def _reply(error: Ap2Error) -> tuple[bytes, bytes]:
    """An error reply on the wire, in two parts with room for one more header between them."""
    reply = error_response(error)
    status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n".encode()
    return status + b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers), b"\r\n" + reply.body


_SHED_HEAD, _SHED_BODY = _reply(OverloadError(QUEUE_FULL))


class HttpProtocol(HttpToolsProtocol):
    """uvicorn alone would buffer an endless header, and wait for ever for an unfinished one."""

    _head_bytes: int | None = 0  # None while a body arrives
    _skipped = False  # the current request was shed, or is to be parsed again

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport, self.loop)))
        self._await_head()
        if os.name == "posix" and len(self.connections) > os.sysconf("SC_OPEN_MAX") - _SPARE_FILES > 0:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)  # this stands only if all of `data` turns out to be head
        try:
            self._parse(data)
        except httptools.HttpParserError:
            message = "The request is not valid HTTP/1.1. Look for unescaped spaces in the URL."
            self._refuse(RequestError(message))
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            message = f"The URL and headers are over {MAX_HEAD_BYTES} bytes. Send images in the body."
            self._refuse(RequestError(message, status=431, code="headers_too_large"))

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._unset_keepalive_if_required()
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
        others = cast(set[HttpProtocol], self.connections)
        closing_times = {other: timer.when() for other in others if (timer := other.timeout_keep_alive_task)}
        others.discard(idle := min(closing_times, key=closing_times.__getitem__))
        idle._refuse(OverloadError("The server has too many connections. Try again shortly."))

    def _shed(self) -> bool:
        """Refuses work without starting a task. Through ASGI, refusals alone could take all of the event loop."""
        app: Any = self.config.app
        service = app.state.service
        if self.parser.get_method() != b"POST" or service.admission.expect() or not self._is_plain():
            return False
        self.transport.writelines(
            (_SHED_HEAD, b"x-request-id: %s\r\n" % request_id_for(self.headers), _SHED_BODY)
        )
        path = route_path(self.url.partition(b"?")[0].decode("latin-1"), service.settings.root_path)
        service.metrics.requests(route_pattern(app, path), 503).inc()
        service.metrics.errors("overloaded").inc()
        self._await_head()
        return True

    def _is_plain(self) -> bool:
        """Anything unusual is left to uvicorn, and is refused by the application."""
        return (
            self.parser.get_http_version() == "1.1"
            and self.parser.should_keep_alive()
            and (self.cycle is None or self.cycle.response_complete)
            and all(name != b"origin" for name, _ in self.headers)  # a browser needs the CORS headers
            and not (self.expect_100_continue or self.flow.write_paused)
            and time.monotonic() < self.deadline
        )

    def _refuse(self, error: Ap2Error) -> None:
        self.transport.write(b"connection: close\r\n".join(_reply(error)))
        self.transport.close()

    def _await_head(self) -> None:
        """uvicorn starts this timer after each reply. Here only a whole head stops it, and not any byte."""
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)


class _JoiningTransport:
    """Joins a reply's head and body. If the server died between the two, a proxy could not send the request again."""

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
