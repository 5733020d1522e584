"""`POST /predict`."""

from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from ap2serve.http import openapi
from ap2serve.http.exchange import describe_in_log, received, service_of
from ap2serve.http.uploads import parse_body
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options, parse_options
from ap2serve.serving.decoding import Upload
from ap2serve.serving.pipeline import InferRequest
from ap2serve.tasks.replies import Reply, reply_fields

router = APIRouter(tags=["Predict"])


@router.post(
    "/predict", response_model=Reply, responses=openapi.PREDICT_REPLIES, openapi_extra=openapi.PREDICT
)
async def predict(request: Request) -> Response:
    """Class probabilities with their uncertainty, for one image or several.

    Send files in the form field `file`, one image as the whole body, or base64 in JSON.
    Options may be query parameters, form fields or JSON keys.
    """
    return await reply_to(request)


async def reply_to(request: Request, *, is_preview: bool = False) -> Response:
    service = service_of(request)
    async with received(request) as (body, deadline):
        model, options, uploads = await read_submission(request, body)
        asked = InferRequest(model, options, uploads, deadline, is_preview)
        options, answers = await service.infer(asked)
        names = [upload.name for upload in uploads]
        content = await service.decoder.run(
            lambda: to_json(reply_fields(model, names, answers, options)), answers.size_bytes
        )
    describe_in_log(request, asked)
    return Response(content, media_type="application/json")


async def read_submission(request: Request, body: bytes) -> tuple[Model, Options, list[Upload]]:
    service, content_type = service_of(request), dict(request.scope["headers"]).get(b"content-type", b"")
    uploads, given = await service.decoder.run(
        lambda: parse_body(body, content_type, service.settings.max_images), len(body)
    )
    if query := request.scope["query_string"]:
        given = [*parse_qsl(query.decode(errors="replace"), keep_blank_values=True), *given]
    options = parse_options(given)
    return service.registry.classifier(options.model, options.version), options, uploads
