"""The web page, `/docs`, and the routes that only the page uses. Nothing is loaded from another host."""

import base64
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.responses import JSONResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from ap2serve.http.errors import RequestError
from ap2serve.http.exchange import received, service_of
from ap2serve.http.predict import read_submission, reply_to
from ap2serve.images.png import as_png
from ap2serve.inference.model import Model
from ap2serve.inference.options import parse_options

router = APIRouter(include_in_schema=False)

_HEADERS = {
    # Swagger UI sets inline styles; scripts stay confined to our own files.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "style-src 'self' 'unsafe-inline'",
    "Cache-Control": "no-cache",
}


class _PageFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


files = _PageFiles(directory=Path(__file__).parent / "page", packages=[("fastapi_offline", "static")])


@router.get("/docs")
@router.get("/")
async def page(request: Request) -> Response:
    name = "docs.html" if request.scope["route"].path == "/docs" else "index.html"
    return await files.get_response(name, request.scope)


@router.get("/page/samples")
async def samples(request: Request) -> dict[str, str]:
    """The bundle's example pictures, in base64 by file name."""
    return {name: base64.b64encode(content).decode() for name, content in _model_of(request).samples.items()}


@router.get("/page/about")
async def about(request: Request) -> dict[str, object]:
    """What `/models` leaves out, and the page needs so as to ask only for what can be answered."""
    manifest, settings = _model_of(request).manifest, service_of(request).settings
    expects = manifest.provenance.get("expects")
    return {
        "expects": expects if isinstance(expects, str) else None,
        "sets_per_class": list(manifest.calibration.conformal_classes),
        "max_error": settings.max_error,
        "max_miss": settings.max_miss,
        "max_samples": settings.max_samples,
        "max_body_bytes": settings.max_body_bytes,
        "has_store": settings.store is not None,
    }


@router.post("/page/view")
async def view(request: Request) -> Response:
    """What the model sees of a picture, as a PNG in base64. Browsers cannot decode all that the server can."""
    service = service_of(request)
    async with received(request) as (body, _deadline):
        model, _, uploads = await read_submission(request, body)
        if len(uploads) != 1:
            raise RequestError("Send one image.")
        decoder, preprocessing = service.decoder, model.manifest.preprocessing
        with service.admission.slot():
            small = await decoder.small(uploads, range(1), preprocessing)
            pixels, reason = small[0] if small else await decoder.photo(uploads, 0, preprocessing)
        content = await decoder.run(lambda: as_png(pixels), pixels.nbytes)
    return JSONResponse({"png": base64.b64encode(content).decode(), "review_reason": reason})


@router.post("/page/predict")
async def predict_view(request: Request) -> Response:
    """`/predict` for a view, which must not be cropped twice. It is not counted in the drift metrics."""
    return await reply_to(request, is_preview=True)


def _model_of(request: Request) -> Model:
    options = parse_options(request.query_params.multi_items())
    return service_of(request).registry.classifier(options.model, options.version)
