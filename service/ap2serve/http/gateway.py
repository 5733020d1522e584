"""What every request passes through: its id, the API key, errors as JSON, the log line and the count."""

import logging
import random
import re
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ap2serve.errors import Ap2Error
from ap2serve.http.errors import RequestError, error_response
from ap2serve.serving.keys import admits
from ap2serve.serving.logs import log, logger
from ap2serve.serving.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]

_PROBES = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_OPEN = _PROBES | {"/", "/docs", "/openapi.json"}
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")


class Gateway:
    """`shortcuts` are POST routes of `app` that are called directly, to spare them the framework's layers."""

    def __init__(self, app: ASGIApp, service: Service, shortcuts: Mapping[str, Endpoint]) -> None:
        self.service = service
        self._app = app
        self._shortcuts = shortcuts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        path, headers = scope["path"], dict(scope["headers"])
        request_id = request_id_for(headers)
        notes: dict[str, object] = {}  # what the route adds to the log line
        scope.update({"ap2.service": self.service, "ap2.notes": notes, "ap2.started": started})
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id), _NO_SNIFFING]
            await send(message)

        shortcut = self._shortcuts.get(path) if scope["method"] == "POST" else None
        try:
            if self.service.settings.api_keys and not (path in _OPEN or path.startswith("/static/")):
                self._check_key(headers)
            if shortcut:
                response = await shortcut(Request(scope, receive))
                await response(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            if not isinstance(error, Ap2Error):
                logger.exception("Unexpected error in request %s", request_id.decode())
            if not status:
                await noted_error(scope, error)(scope, receive, send_with_id)
        route = path if shortcut else getattr(scope.get("route"), "path", None) or "other"
        self.service.metrics.requests(route, status).inc()
        # Probes come for ever, and a line for each shed request would add to the overload.
        routine = path in _PROBES or path == "/metrics" or notes.get("code") == "overloaded"
        log(
            logging.DEBUG if routine else logging.WARNING if status >= 500 else logging.INFO,
            "request",
            request_id=request_id.decode(),
            http_method=scope["method"],
            path=path[:200],
            status=status,
            duration_ms=round((time.perf_counter() - started) * 1000, 2),
            **notes,
        )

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
