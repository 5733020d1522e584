"""What every request passes through. Each middleware has one job, and `middleware_for` gives their order."""

import logging
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ap2serve.errors import Ap2Error
from ap2serve.http.errors import RequestError, reported
from ap2serve.http.predict import predict
from ap2serve.http.tensors import HEADER_LENGTH
from ap2serve.serving.keys import admits
from ap2serve.serving.logs import log, logger
from ap2serve.serving.service import Service

_PROBES = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_OPEN = _PROBES | {"", "/", "/docs", "/openapi.json"}
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_REBALANCE_S = 0.05  # between closed connections, so that the last one has landed
_HOST = re.compile(r"^\w+://[^/]*")
# A prefix that begins so cannot be told from a route, so the proxy must take it off.
_ROUTE_START = re.compile(
    r"/(predict|feedback|review|models|metrics|docs|static|page|v2|v2/(health|models)(/.*)?)"
)


def middleware_for(service: Service) -> list[Middleware]:
    """Outermost first. Refusals are made inside CORS, so that a browser can read them."""
    settings, exposed = service.settings, ["X-Request-Id", "Retry-After", HEADER_LENGTH]
    cors = Middleware(
        CORSMiddleware,
        settings.cors_origins,
        ["GET", "HEAD", "POST", "PUT", "DELETE"],
        ["*"],
        expose_headers=exposed,
    )
    stack = [
        Middleware(RootPathMiddleware, service) if settings.root_path else None,
        Middleware(RequestIdMiddleware, service),
        Middleware(AccessLogMiddleware, service),
        cors if settings.cors_origins else None,
        Middleware(ErrorMiddleware, service),
        Middleware(ApiKeyMiddleware, service) if settings.api_keys else None,
        Middleware(RebalancingMiddleware, service) if settings.workers > 1 else None,
        Middleware(ShortcutMiddleware, service),
        Middleware(RelativeRedirectMiddleware, service),
        Middleware(HeadMiddleware, service),
    ]
    return [middleware for middleware in stack if middleware]


class HttpMiddleware(ABC):
    """Starlette's `BaseHTTPMiddleware` would start a task for each layer of each request."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self.service = app, service

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return (self.handle if scope["type"] == "http" else self.app)(scope, receive, send)

    @abstractmethod
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class RootPathMiddleware(HttpMiddleware):
    """Makes the routes work whether a proxy takes `--root-path` off or passes it on."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = scope["root_path"] = self.service.settings.root_path
        if not f"{scope['path']}/".startswith(f"{prefix}/") or _ROUTE_START.fullmatch(prefix):
            scope["path"] = prefix + scope["path"]
        await self.app(scope, receive, send)


class RequestIdMiddleware(HttpMiddleware):
    """Gives the request the id that its client chose, or a new one, and repeats it in the reply."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = request_id_for(scope["headers"])
        scope["ap2.id"] = request_id.decode()
        added = [(b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")]
        await self.app(scope, receive, _before_reply(lambda reply: reply["headers"].extend(added), send))


class AccessLogMiddleware(HttpMiddleware):
    """Counts the request, and logs it with whatever the route has put in `scope["ap2.log"]`."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, path = time.perf_counter(), _route_path(scope)
        fields = scope["ap2.log"] = {"request_id": scope["ap2.id"], "http_method": scope["method"]}
        fields |= {"path": path[:200], "status": 0}
        await self.app(
            scope, receive, _before_reply(lambda reply: fields.update(status=reply["status"]), send)
        )
        self.service.metrics.requests(route_pattern(scope["app"], path), fields["status"]).inc()
        # Probes come for ever, and a line for each shed request would add to the overload.
        routine = path in _PROBES or path == "/metrics" or fields.get("code") == "overloaded"
        level = logging.DEBUG if routine else logging.WARNING if fields["status"] >= 500 else logging.INFO
        log(level, "request", **fields, duration_ms=round((time.perf_counter() - started) * 1000, 2))


class ErrorMiddleware(HttpMiddleware):
    """Turns whatever is raised into a JSON reply."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Ap2Error as error:
            await reported(scope, error)(scope, receive, send)
        except Exception:
            logger.exception("Unexpected error in request %s", scope["ap2.id"])
            message = (
                "The server failed. Its log has the cause, under the id in this reply's X-Request-Id header."
            )
            await reported(scope, RequestError(message, status=500, code="internal_error"))(
                scope, receive, send
            )


class ApiKeyMiddleware(HttpMiddleware):
    """Asks for a key everywhere but at the probes and the files of the two pages."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = _route_path(scope), dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")
        if not (
            path in _OPEN
            or path.startswith("/static/")
            or admits(self.service.settings.api_keys, given.strip())
        ):
            cause = "The API key is wrong" if given else "This server needs an API key"
            message = f"{cause}. Send `Authorization: Bearer KEY` or `X-API-Key: KEY`."
            raise RequestError(message, status=401, code="unauthorized")
        await self.app(scope, receive, send)


class RebalancingMiddleware(HttpMiddleware):
    """A connection stays with the worker that accepted it, so a busy one has clients connect anew."""

    _closed_at = 0.0

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        def close_if_busy(reply: Message) -> None:
            if self.service.has_too_many_clients() and time.monotonic() - self._closed_at > _REBALANCE_S:
                self._closed_at = time.monotonic()
                reply["headers"].append((b"connection", b"close"))

        await self.app(scope, receive, _before_reply(close_if_busy, send))


class ShortcutMiddleware(HttpMiddleware):
    """Calls `POST /predict` without FastAPI's layers, which cost a fifth of a small request."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_predict = scope["method"] == "POST" and _route_path(scope) == "/predict"
        app = await predict(Request(scope, receive)) if is_predict else self.app
        await app(scope, receive, send)


class RelativeRedirectMiddleware(HttpMiddleware):
    """Takes the scheme and the host out of redirects, since behind a proxy we know neither."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        def strip_host(reply: Message) -> None:
            if reply["status"] == 307:
                headers = MutableHeaders(scope=reply)
                headers["location"] = _HOST.sub("", headers["location"])

        await self.app(scope, receive, _before_reply(strip_host, send))


class HeadMiddleware(HttpMiddleware):
    """Answers HEAD as GET, which FastAPI does not. The server still knows to send no body."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app({**scope, "method": "GET"} if scope["method"] == "HEAD" else scope, receive, send)


def request_id_for(headers: list[tuple[bytes, bytes]]) -> bytes:
    given = dict(headers).get(b"x-request-id", b"")
    return given if _REQUEST_ID.fullmatch(given) else b"%032x" % random.getrandbits(128)


def route_pattern(app: Any, path: str) -> str:
    """The label of a request in the metrics, which a client cannot choose."""
    return next((route.path for route in app.routes if route.path_regex.match(path)), "other")


def _route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def _before_reply(change: Callable[[Message], object], send: Send) -> Send:
    """`send`, with a call of `change` on the reply's status and headers."""

    def changed(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            change(message)
        return send(message)

    return changed
