"""The routes, put together into one ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ap2serve.errors import Ap2Error
from ap2serve.http import feedback, openapi, predict, status, v2, web
from ap2serve.http.errors import RequestError
from ap2serve.http.gateway import Gateway, noted_error
from ap2serve.serving.service import Service
from ap2serve.serving.settings import Settings
from ap2serve.serving.worker import Link


def create_app(settings: Settings, link: Link | None = None) -> Gateway:
    service = Service(settings, link)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, object]]:
        pulse = asyncio.create_task(service.watchdog.watch_event_loop())
        yield {"service": service, "prefix": settings.root_path.encode()}  # for the protocol
        pulse.cancel()
        service.close()

    app = FastAPI(
        title="ap2serve",
        summary="Image classifiers that say how sure they are, in one pass.",
        version=version("ap2serve"),
        servers=[{"url": settings.root_path}] if settings.root_path else None,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={Ap2Error: _refuse, HTTPException: _refuse_route, Exception: _refuse},
    )
    for routes in (predict, feedback, status, v2, web):
        app.include_router(routes.router)
    app.mount("/static", web.files)
    openapi.complete(app, with_keys=bool(settings.api_keys))
    return Gateway(app, service, shortcuts={"/predict": predict.predict})


async def _refuse(request: Request, error: Exception) -> Response:
    return noted_error(request.scope, error)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405:
        message, code = f"This route does not take {request.method}. See /docs.", "method_not_allowed"
    elif error.status_code == 404:
        message, code = "There is no such route. See /docs.", "not_found"
    else:
        message, code = f"{error.detail}.", None
    response = noted_error(request.scope, RequestError(message, status=error.status_code, code=code))
    response.headers.update(error.headers or {})
    return response
