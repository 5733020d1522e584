"""The Open Inference Protocol over REST, as KServe and Triton's clients speak it."""

from importlib.metadata import version as installed_version
from typing import Any

from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel
from pydantic_core import to_json

from ap2serve.errors import OptionError
from ap2serve.http import openapi
from ap2serve.http.errors import RequestError
from ap2serve.http.exchange import describe_in_log, received, service_of
from ap2serve.http.status import healthz, readyz
from ap2serve.http.tensors import (
    HEADER_LENGTH,
    InferenceRequest,
    InferenceResponse,
    meant_for_us,
    parse_request,
    write_output,
)
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options, as_text, parse_options
from ap2serve.inference.task import TensorMetadata
from ap2serve.serving.pipeline import InferRequest
from ap2serve.text import quoted

router = APIRouter(tags=["Open Inference Protocol"])

_MODEL, _VERSION = "/v2/models/{model}", "/v2/models/{model}/versions/{version}"


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


@router.get("/v2", responses=openapi.errors(401))
async def server_metadata() -> ServerMetadata:
    return ServerMetadata(
        name="ap2serve", version=installed_version("ap2serve"), extensions=["binary_tensor_data"]
    )


@router.get("/v2/health/live", responses=openapi.errors(503), openapi_extra=openapi.NO_KEY)
async def server_live(request: Request) -> dict[str, bool]:
    await healthz(request)
    return {"live": True}


@router.get("/v2/health/ready", responses=openapi.errors(503), openapi_extra=openapi.NO_KEY)
async def server_ready(request: Request) -> dict[str, bool]:
    await readyz(request)
    return {"ready": True}


async def model_metadata(request: Request) -> ModelMetadata:
    model = _model(request)
    inputs, outputs = model.task.signature()
    return ModelMetadata(
        name=model.name,
        versions=[str(version) for version in service_of(request).registry.models.get(model.name, [])],
        platform="onnx_onnxv1",
        inputs=inputs,
        outputs=outputs,
    )


async def model_ready(request: Request) -> dict[str, str | bool]:
    await readyz(request)
    return {"name": _model(request).name, "ready": True}


async def infer(request: Request) -> Response:
    """Takes one input, `image` or `input`. Outputs are named as the fields of `/predict`.

    A regression model takes rows of a table as `input`, and gives `mean`, `variance` and `interval`.
    """
    service, header_length = service_of(request), request.headers.get(HEADER_LENGTH)
    async with received(request) as (body, deadline):
        model = _model(request)
        message, inputs = await service.decoder.run(
            lambda: parse_request(body, header_length, model.task, service.settings.max_images), len(body)
        )
        parameters = dict(message.parameters or {})
        binary = parameters.pop("binary_data_output", False) is True
        ours = [(name, value) for name, value in parameters.items() if meant_for_us(name)]
        options = parse_options([*request.query_params.multi_items(), *ours])
        if options.model is not None or options.version is not None:
            raise OptionError("Under /v2, the model and its version go in the path, not in the parameters.")
        asked = InferRequest(model, options, inputs, deadline)
        options, answers = await service.infer(asked)
        response = await service.decoder.run(
            lambda: _response(model, options, message, answers, binary), answers.size_bytes
        )
    describe_in_log(request, asked)
    return response


for _path in (_MODEL, _VERSION):
    _named = {"parameters": openapi.path_parameters(_path)}
    router.get(_path, responses=openapi.errors(400, 401, 404), openapi_extra=_named)(model_metadata)
    router.get(f"{_path}/ready", responses=openapi.errors(400, 401, 404, 503), openapi_extra=_named)(
        model_ready
    )
    router.post(
        f"{_path}/infer",
        response_model=InferenceResponse,
        responses=openapi.INFER_REPLIES,
        openapi_extra=_named | openapi.json_body(InferenceRequest),
    )(infer)


def _model(request: Request) -> Model:
    named = parse_options(request.path_params.items())
    return service_of(request).registry.find(request.path_params["model"], named.version)


def _response(
    model: Model, options: Options, message: InferenceRequest, answers: Answers, binary: bool
) -> Response:
    available = _outputs(model, options, answers)
    wanted = {} if message.outputs else dict.fromkeys(available, binary)
    for output in message.outputs or []:
        if output.name not in available:
            advice = f"This request has: {', '.join(available)}."
            raise RequestError(f"There is no output {quoted(output.name)}. {advice}", code="unknown_output")
        own = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = binary if own is None else own
    entries, contents = zip(
        *(write_output(name, available[name], raw) for name, raw in wanted.items()), strict=True
    )
    parameters = {name: as_text(value) for name, value in options.used().items() if value is not None}
    timings = {f"timings_ms.{method}": round(ms, 3) for method, ms in answers.timings_ms.items()}
    header = to_json(
        {
            "model_name": model.name,
            "model_version": str(model.version),
            **({} if message.id is None else {"id": message.id}),
            "parameters": {"method": options.method} | parameters | timings,
            "outputs": entries,
        }
    )
    if not any(wanted.values()):
        return Response(header, media_type="application/json")
    content = b"".join((header, *contents))
    return Response(content, headers={HEADER_LENGTH: str(len(header))}, media_type="application/octet-stream")


def _outputs(model: Model, options: Options, answers: Answers) -> dict[str, NDArray[Any] | list[str]]:
    outputs: dict[str, NDArray[Any] | list[str]] = {}
    for prefix, method in [("", options.method), *((f"comparisons.{m}.", m) for m in options.compare)]:
        outputs |= {
            prefix + name: values for name, values in model.task.tensors(answers.columns[method]).items()
        }
    return outputs
