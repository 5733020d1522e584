"""The routes, put together into one ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware

from ap2serve.http import feedback, openapi, predict, review, status, v2, web
from ap2serve.http.middleware import layered
from ap2serve.serving.service import Service
from ap2serve.serving.settings import Settings
from ap2serve.serving.worker import SupervisorChannel


def create_app(settings: Settings, supervisor: SupervisorChannel | None = None) -> FastAPI:
    service = Service(settings, supervisor)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        pulse = asyncio.create_task(service.watchdog.watch_event_loop())
        yield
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
        telemetry={"tracing": False, "metrics": False, "logs": False},  # or requests seek a collector
    )
    # In place of FastAPI's own layers, so that its refusals take the shape of ours.
    app.middleware_stack = layered(service, AsyncExitStackMiddleware(app.router))
    app.state.service = service
    for module in (predict, v2, feedback, review, status, web):
        app.routes.extend(module.router.routes)  # `include_router` would match each request twice
    app.mount("/static", web.files)
    openapi.complete(app, with_keys=bool(settings.api_key))
    return app
