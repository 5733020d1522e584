"""Probes, metrics and the list of models."""

import operator
from functools import reduce
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import PlainTextResponse

from ap2serve.http import openapi
from ap2serve.http.errors import RequestError
from ap2serve.http.exchange import service_of
from ap2serve.inference.model import Model
from ap2serve.inference.task import TASKS, Info

router = APIRouter(tags=["Status"])


class Status(BaseModel):
    status: str


_AnyInfo: Any = reduce(operator.or_, (task.info_type for task in TASKS.values()))


class RefusedBundle(BaseModel):
    bundle: str
    error: str


class ModelList(BaseModel):
    default: str | None = Field(description="The model of requests that name none.")
    models: list[_AnyInfo]
    refused: list[RefusedBundle]


@router.get("/models", responses=openapi.errors(401))
async def models(request: Request) -> ModelList:
    """The models in service, and the bundles that were refused."""
    registry = service_of(request).registry
    infos = [_info(versions) for versions in registry.models.values()]
    refused = [RefusedBundle(bundle=bundle, error=error) for bundle, error in registry.refused.items()]
    return ModelList(default=registry.default, models=infos, refused=refused)


def _info(versions: dict[int, Model]) -> Info:
    newest = versions[max(versions)]
    runtime = newest.runtime
    return newest.task.info_type(
        name=newest.name,
        version=str(newest.version),
        versions=[str(version) for version in versions],
        task=newest.manifest.task,
        quality=newest.manifest.quality,
        device=runtime.device.name,
        provider=runtime.device.provider,
        kernels=runtime.kernels,
        **newest.task.info,
    )


@router.get("/healthz", responses=openapi.errors(503), openapi_extra=openapi.NO_KEY)
async def healthz(request: Request) -> Status:
    """The process is alive, and none of its threads is stuck."""
    if problem := service_of(request).watchdog.problem():
        raise RequestError(f"{problem} Restart the server.", status=503, code="unhealthy")
    return Status(status="ok")


@router.get("/readyz", responses=openapi.errors(503), openapi_extra=openapi.NO_KEY)
async def readyz(request: Request) -> Status:
    """The models are loaded and warm, and the server is not shutting down."""
    await healthz(request)
    if service_of(request).is_draining():
        raise RequestError("The server is shutting down. Use another replica.", status=503, code="draining")
    return Status(status="ready")


@router.get("/metrics", response_class=PlainTextResponse, responses=openapi.errors(401))
async def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over all workers."""
    content = await run_in_threadpool(service_of(request).exposition)
    return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)
