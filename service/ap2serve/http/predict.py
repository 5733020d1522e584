"""`POST /predict`."""

from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from ap2serve.http import openapi
from ap2serve.http.exchange import Exchange
from ap2serve.http.uploads import parse_body
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options, parse_options
from ap2serve.serving.decoding import Upload
from ap2serve.serving.defaults import with_default_max_error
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
    return await Exchange(request).run(_predict)


async def _predict(exchange: Exchange) -> Response:
    model, options, uploads = await read_submission(exchange)
    answers = await exchange.service.pipeline.answer(model, options, uploads, exchange.deadline)
    response = await write_reply(exchange, model, options, uploads, answers)
    exchange.record(model, options, answers)
    return response


async def read_submission(exchange: Exchange) -> tuple[Model, Options, list[Upload]]:
    service, body = exchange.service, exchange.body
    content_type = exchange.headers.get(b"content-type", b"")
    uploads, given = await service.pipeline.decoder.run(
        lambda: parse_body(body, content_type, service.settings.max_images), len(body)
    )
    if query := exchange.request.scope["query_string"]:
        given = [*parse_qsl(query.decode(errors="replace"), keep_blank_values=True), *given]
    options = parse_options(given).seeded()
    model = service.registry.classifier(options.model, options.version)
    return model, with_default_max_error(options, model, service.settings.max_error), uploads


async def write_reply(
    exchange: Exchange, model: Model, options: Options, uploads: list[Upload], answers: Answers
) -> Response:
    names = [upload.name for upload in uploads]
    content = await exchange.service.pipeline.decoder.run(
        lambda: to_json(reply_fields(model, names, answers, options)), answers.size_bytes
    )
    return Response(content, media_type="application/json")
