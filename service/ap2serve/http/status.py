"""Probes, metrics and the list of models."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field, JsonValue
from starlette.concurrency import run_in_threadpool
from starlette.responses import PlainTextResponse

from ap2serve.format.manifest import Capabilities
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.http import openapi
from ap2serve.http.errors import RequestError
from ap2serve.inference.model import AnyModel, RegressionModel
from ap2serve.serving.service import service_of

router = APIRouter(tags=["Status"])


class Status(BaseModel):
    status: str


class _Info(BaseModel):
    name: str
    version: str = Field(description="The highest version, which the other fields describe.")
    versions: list[str]
    task: str
    quality: dict[str, JsonValue] = Field(description="As measured when the bundle was made.")
    device: str
    provider: str
    kernels: str


class ModelInfo(_Info):
    classes: list[str]
    preprocessing: Preprocessing
    capabilities: Capabilities


class RegressionInfo(_Info):
    inputs: list[str] = Field(description="The columns of `input`, in order.")
    targets: list[str] = Field(description="The columns of the outputs, in order.")


class RefusedBundle(BaseModel):
    bundle: str
    error: str


class ModelList(BaseModel):
    default: str | None = Field(description="The model of requests that name none.")
    models: list[ModelInfo | RegressionInfo]
    refused: list[RefusedBundle]


@router.get("/models", responses=openapi.errors(401))
async def models(request: Request) -> ModelList:
    """The models in service, and the bundles that were refused."""
    registry = service_of(request).registry
    infos = [_info(versions) for versions in registry.models.values()]
    refused = [RefusedBundle(bundle=bundle, error=error) for bundle, error in registry.refused.items()]
    return ModelList(default=registry.default, models=infos, refused=refused)


def _info(versions: dict[int, AnyModel]) -> ModelInfo | RegressionInfo:
    newest = versions[max(versions)]
    runtime = newest.runtime
    shared = _Info(
        name=newest.name,
        version=str(newest.version),
        versions=[str(version) for version in versions],
        task=newest.manifest.task,
        quality=newest.manifest.quality,
        device=runtime.device.name,
        provider=runtime.device.provider,
        kernels=runtime.kernels,
    )
    if isinstance(newest, RegressionModel):
        return RegressionInfo(
            **dict(shared),
            inputs=[column.name for column in newest.manifest.inputs],
            targets=[column.name for column in newest.manifest.targets],
        )
    manifest = newest.manifest
    return ModelInfo(
        **dict(shared),
        classes=manifest.classes,
        preprocessing=manifest.preprocessing,
        capabilities=manifest.capabilities,
    )


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", openapi_extra=openapi.NO_KEY)
async def healthz() -> Status:
    """The process is alive."""
    return Status(status="ok")


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", responses=openapi.errors(503), openapi_extra=openapi.NO_KEY)
async def readyz(request: Request) -> Status:
    """The models are loaded and warm, and the server is not shutting down."""
    if service_of(request).draining:
        raise RequestError("The server is shutting down. Use another replica.", status=503, code="draining")
    return Status(status="ready")


@router.get("/metrics", response_class=PlainTextResponse, responses=openapi.errors(401))
async def metrics(request: Request) -> Response:
    """Prometheus metrics, summed over all workers."""
    content = await run_in_threadpool(service_of(request).metrics.exposition)
    return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)
