"""What every request passes through. Each layer has one job, and `layered` gives their order.

They are plain ASGI, since Starlette's `BaseHTTPMiddleware` would start a task for each layer of each request.
"""

import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ap2serve.http.errors import RequestError, reported
from ap2serve.http.predict import predict
from ap2serve.http.tensors import HEADER_LENGTH
from ap2serve.serving.keys import admits
from ap2serve.serving.logs import log
from ap2serve.serving.service import Service

SHORTCUT = "POST", "/predict"
_PROBES = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_OPEN = _PROBES | {"", "/", "/docs", "/openapi.json"}
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_HOST = re.compile(r"^\w+://[^/]*")
# A prefix that begins so cannot be told from a route, so the proxy must take it off.
_ROUTE_START = re.compile(
    r"/(predict|feedback|review|models|metrics|docs|static|page|v2|v2/(health|models)(/.*)?)"
)


def layered(service: Service, routes: ASGIApp) -> ASGIApp:
    """Innermost first. Refusals are made inside CORS, so that a browser can read them."""
    settings = service.settings
    app: ASGIApp = partial(_dispatch, service, routes)
    if settings.workers > 1:
        app = partial(_rebalance, service, app)
    if settings.api_key:
        app = partial(_require_key, service, app)
    app = partial(_reply_to_errors, app)
    if settings.cors_origin:
        methods = ["GET", "HEAD", "POST", "PUT", "DELETE"]
        exposed = ["X-Request-Id", "Retry-After", HEADER_LENGTH]
        app = CORSMiddleware(app, settings.cors_origin, methods, ["*"], expose_headers=exposed)
    return partial(_record, service, app)


async def _record(service: Service, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Gives the request an id, counts it, and logs it with whatever the route has put in `scope["ap2.log"]`."""
    if scope["type"] == "lifespan":  # no request, so none of the layers applies
        await scope["app"].router(scope, receive, send)
        return
    started, request_id = time.perf_counter(), request_id_for(scope["headers"])
    path = scope["ap2.path"] = route_path(scope["path"], service.settings.root_path)
    fields = {"request_id": request_id.decode(), "http_method": scope["method"], "path": path[:200]}
    scope["ap2.log"] = fields

    def stamp(reply: Message) -> None:
        fields["status"] = reply["status"]
        reply["headers"] += [(b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")]

    await app(scope, receive, _before_reply(stamp, send))
    service.metrics.requests(route_pattern(scope["app"], path), fields["status"]).inc()
    # Probes come for ever, and a line for each shed request would add to the overload.
    routine = path in _PROBES or path == "/metrics" or fields.get("code") == "overloaded"
    level = logging.DEBUG if routine else logging.WARNING if fields["status"] >= 500 else logging.INFO
    log(level, "request", **fields, duration_ms=round((time.perf_counter() - started) * 1000, 2))


async def _reply_to_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        await app(scope, receive, send)
    except Exception as error:
        await reported(scope, error)(scope, receive, send)


async def _require_key(service: Service, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Everywhere but at the probes and the files of the pages."""
    path, headers = scope["ap2.path"], dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    given = headers.get(b"x-api-key") or (token if scheme.lower() == b"bearer" else b"")
    if not (path in _OPEN or path.startswith("/static/") or admits(service.settings.api_key, given.strip())):
        cause = "The API key is wrong" if given else "This server needs an API key"
        message = f"{cause}. Send `Authorization: Bearer KEY` or `X-API-Key: KEY`."
        raise RequestError(message, status=401, code="unauthorized")
    await app(scope, receive, send)


async def _rebalance(service: Service, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """A connection stays with the worker that accepted it, so a busy one has clients connect anew."""

    def close_if_busy(reply: Message) -> None:
        if service.supervisor and service.supervisor.sends_client_away(service.admission.queue_depth):
            reply["headers"].append((b"connection", b"close"))

    await app(scope, receive, _before_reply(close_if_busy, send))


async def _dispatch(service: Service, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Hands the request to FastAPI, but for `POST /predict`: its layers cost a fifth of a small request."""
    method, path, prefix = scope["method"], scope["ap2.path"], service.settings.root_path
    if (method, path) == SHORTCUT:
        response = await predict(Request(scope, receive))
        await response(scope, receive, send)
        return

    def strip_host(reply: Message) -> None:
        if reply["status"] == 307:  # behind a proxy, we know neither the scheme nor the host
            headers = MutableHeaders(scope=reply)
            headers["location"] = _HOST.sub("", headers["location"])

    # FastAPI does not answer HEAD. The server still knows to send no body.
    routed = {"method": "GET" if method == "HEAD" else method, "root_path": prefix, "path": prefix + path}
    await app({**scope, **routed}, receive, _before_reply(strip_host, send))


def route_path(path: str, prefix: str) -> str:
    """The same whether a proxy takes `--root-path` off or passes it on."""
    has_prefix = prefix and f"{path}/".startswith(f"{prefix}/") and not _ROUTE_START.fullmatch(prefix)
    return path.removeprefix(prefix) if has_prefix else path


def request_id_for(headers: list[tuple[bytes, bytes]]) -> bytes:
    given = dict(headers).get(b"x-request-id", b"")
    return given if _REQUEST_ID.fullmatch(given) else b"%032x" % random.getrandbits(128)


def route_pattern(app: Any, path: str) -> str:
    """The label of a request in the metrics, which a client cannot choose."""
    return next((route.path for route in app.routes if route.path_regex.match(path)), "other")


def _before_reply(change: Callable[[Message], object], send: Send) -> Send:
    """`send`, with a call of `change` on the reply's status and headers."""

    def changed(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            change(message)
        return send(message)

    return changed
