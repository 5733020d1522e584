"""What every request passes through: its id, the prefix, CORS, the API key, errors as JSON, the log line."""

import logging
import random
import re
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ap2serve.errors import Ap2Error
from ap2serve.http.errors import RequestError, error_response
from ap2serve.http.tensors import HEADER_LENGTH
from ap2serve.serving.keys import admits
from ap2serve.serving.logs import log, logger
from ap2serve.serving.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]

_PROBES = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_OPEN = _PROBES | {"", "/", "/docs", "/openapi.json"}
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")
_HOST = re.compile(rb"^\w+://[^/]*")
# A prefix that begins so cannot be told from a route, so the proxy must take it off.
_ROUTE_START = re.compile(r"/(predict|feedback|models|metrics|docs|static|page|v2|v2/(health|models)(/.*)?)")


class Gateway:
    """`shortcuts` are POST routes of `app` that are called directly, to spare them the framework's layers."""

    def __init__(self, app: ASGIApp, service: Service, shortcuts: Mapping[str, Endpoint]) -> None:
        self.service = service
        self._app = app
        self._shortcuts = shortcuts
        self._prefix = service.settings.root_path
        self._may_have_prefix = self._prefix and not _ROUTE_START.fullmatch(self._prefix)
        self._answer: ASGIApp = self._guarded
        if origins := service.settings.cors_origins:
            exposed = ["X-Request-Id", "Retry-After", HEADER_LENGTH]
            self._answer = CORSMiddleware(
                self._guarded, origins, ["GET", "HEAD", "POST"], ["*"], expose_headers=exposed
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, method, path = time.perf_counter(), scope["method"], scope["path"]
        if self._may_have_prefix and f"{path}/".startswith(f"{self._prefix}/"):
            path = path.removeprefix(self._prefix)
        request_id = request_id_for(dict(scope["headers"]))
        notes: dict[str, object] = {}  # what the route adds to the log line
        scope = {
            **scope,
            "method": "GET" if method == "HEAD" else method,  # the server still knows to send no body
            "path": self._prefix + path,
            "root_path": self._prefix,
            "ap2.service": self.service,
            "ap2.notes": notes,
            "ap2.started": started,
            "ap2.id": request_id,
        }
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], message["headers"]
                if status == 307:  # behind a proxy, we know neither the scheme nor the host
                    headers = [(key, _HOST.sub(b"", value)) for key, value in headers]
                message["headers"] = [*headers, (b"x-request-id", request_id), _NO_SNIFFING]
            await send(message)

        await self._answer(scope, receive, send_with_id)
        route = scope.get("ap2.route") or getattr(scope.get("route"), "path", None) or "other"
        self.service.metrics.requests(route, status).inc()
        # Probes come for ever, and a line for each shed request would add to the overload.
        routine = path in _PROBES or path == "/metrics" or notes.get("code") == "overloaded"
        log(
            logging.DEBUG if routine else logging.WARNING if status >= 500 else logging.INFO,
            "request",
            request_id=request_id.decode(),
            http_method=method,
            path=path[:200],
            status=status,
            duration_ms=round((time.perf_counter() - started) * 1000, 2),
            **notes,
        )

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(self._prefix)
        shortcut = self._shortcuts.get(path) if scope["method"] == "POST" else None
        scope["ap2.route"] = shortcut and path
        try:
            if self.service.settings.api_keys and not (path in _OPEN or path.startswith("/static/")):
                self._check_key(dict(scope["headers"]))
            app = await shortcut(Request(scope, receive)) if shortcut else self._app
            await app(scope, receive, send)
        except Exception as error:
            if not isinstance(error, Ap2Error):
                logger.exception("Unexpected error in request %s", scope["ap2.id"].decode())
            if "code" not in scope["ap2.notes"]:  # FastAPI answers a bug first, and then raises it
                await noted_error(scope, error)(scope, receive, send)

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")
        if not admits(self.service.settings.api_keys, given.strip()):
            cause = "The API key is wrong" if given else "This server needs an API key"
            message = f"{cause}. Send `Authorization: Bearer KEY` or `X-API-Key: KEY`."
            raise RequestError(message, status=401, code="unauthorized")


def request_id_for(headers: dict[bytes, bytes]) -> bytes:
    given = headers.get(b"x-request-id", b"")
    return given if _REQUEST_ID.fullmatch(given) else b"%032x" % random.getrandbits(128)


def noted_error(scope: Scope, error: Exception) -> Response:
    """The reply for `error`, which is also counted and put in the request's log line."""
    if not isinstance(error, Ap2Error):
        advice = "Its log has the cause, under the id in this reply's X-Request-Id header."
        error = RequestError(f"The server failed. {advice}", status=500, code="internal_error")
    scope["ap2.service"].metrics.errors(error.code).inc()
    scope["ap2.notes"].update(code=error.code, error=str(error))
    # The frames hold the body, in cycles that would last until the next full garbage collection.
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error_response(error)
