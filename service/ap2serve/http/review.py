"""The routes of `--store`: the queue, labels, and what audits have found."""

import io
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.http import openapi
from ap2serve.http.encodings import Body, parse_json_object, validated
from ap2serve.http.errors import RequestError
from ap2serve.http.exchange import received, service_of
from ap2serve.images.formats import open_image
from ap2serve.images.png import as_png
from ap2serve.review.records import Item, ModelStatus
from ap2serve.serving.decoding import Upload

if TYPE_CHECKING:
    from ap2serve.serving.reviews import Reviews

T = TypeVar("T")

_ERRORS = openapi.errors(401, 404, 503) | {"4XX": openapi.errors(400)[400]}  # or FastAPI lists a 422
router = APIRouter(tags=["Review"], responses=_ERRORS)

_LONGEST_SIDE = 1600
_WHOLE = Preprocessing(input_shape=(3, 1, 1), mean=(0, 0, 0), std=(1, 1, 1), pad=True)
_BROWSERS_SHOW = {"PNG": "png", "JPEG": "jpeg", "MPO": "jpeg", "WEBP": "webp", "GIF": "gif", "BMP": "bmp"}
_ONLY_A_PICTURE = {"Content-Security-Policy": "default-src 'none'; sandbox", "Cache-Control": "no-store"}
_TEXT = r"^[^\x00]*$"
Id = Annotated[str, Path(pattern=_TEXT, description="A prediction's `id`.")]


class Wanted(BaseModel, extra="forbid"):
    limit: int = Field(100, ge=1, le=10_000)
    model: str | None = Field(None, pattern=_TEXT)


class Lease(Wanted):
    reviewer: str = Field(min_length=1, max_length=100, pattern=_TEXT, description="Any word of one's own.")
    limit: int = Field(1, ge=1, le=100)


class Label(BaseModel, coerce_numbers_to_str=True):
    label: str | None = Field(description="The true class, or null if it is none of them.")


class ReviewStatus(BaseModel):
    audit_share: float
    models: list[ModelStatus]


@router.get("/review")
async def queue(request: Request, wanted: Annotated[Wanted, Query()]) -> dict[str, list[Item]]:
    """The stored images that have no label yet: audits first, and then the oldest."""
    return {"items": await _call(request, lambda reviews: reviews.store.queue(**dict(wanted)))}


@router.post("/review/lease", openapi_extra=openapi.json_body(Lease))
async def lease(request: Request) -> dict[str, list[Item]]:
    """The next images for one reviewer. For ten minutes, no other gets them."""
    wanted = await _body(request, Lease)
    return {"items": await _call(request, lambda reviews: reviews.store.queue(**dict(wanted)))}


@router.get("/review/status")
async def status(request: Request) -> ReviewStatus:
    """What is left to label, and what the audits say of each version in service."""
    models = await _call(request, lambda reviews: reviews.status())
    return ReviewStatus(audit_share=service_of(request).settings.audit_share, models=models)


@router.get("/review/{id}/image", response_class=Response)
async def image(request: Request, id: Id) -> Response:
    """The file as it was sent, or a PNG of it if a browser could not show it as the model sees it."""
    name, data = await _call(request, lambda reviews: reviews.store.file(id))
    registry, decoder = service_of(request).registry, service_of(request).decoder
    white_level = registry.find(name).manifest.preprocessing.white_level if name in registry.models else None
    opened = await decoder.run(lambda: open_image(io.BytesIO(data), id, math.inf), len(data))
    if not white_level and opened.format in _BROWSERS_SHOW:
        return Response(data, 200, _ONLY_A_PICTURE, f"image/{_BROWSERS_SHOW[opened.format]}")
    side = min(max(opened.size), _LONGEST_SIDE)
    whole = _WHOLE.model_copy(update={"input_shape": (3, side, side), "white_level": white_level})
    pixels, _ = await decoder.photo([Upload(id, data)], 0, whole)
    png = await decoder.run(lambda: as_png(pixels), pixels.nbytes)
    return Response(png, 200, _ONLY_A_PICTURE, "image/png")


@router.put("/review/{id}", openapi_extra=openapi.json_body(Label))
async def label(request: Request, id: Id) -> dict[str, str | None]:
    """Gives an image its true label, or corrects it. Once this has answered, the label is on the disk."""
    given = await _body(request, Label)
    await _call(request, lambda reviews: reviews.store.label(id, given.label))
    return {"id": id, "label": given.label}


@router.delete("/review/{id}/label", status_code=204)
async def undo(request: Request, id: Id) -> None:
    """Takes the label back, so that the image is in the queue again."""
    await _call(request, lambda reviews: reviews.store.unlabel(id))


@router.post("/review/{id}/skip", status_code=204)
async def skip(request: Request, id: Id) -> None:
    """For ten minutes, nobody is leased this image."""
    await _call(request, lambda reviews: reviews.store.skip(id))


@router.delete("/review/{id}", status_code=204)
async def delete(request: Request, id: Id) -> None:
    """Deletes the image and its label."""
    await _call(request, lambda reviews: reviews.store.delete(id))


@router.delete("/review/stops/{model}/{version}", status_code=204)
async def lift(request: Request, model: str, version: int) -> None:
    """Lets a version that audits have stopped accept images again."""
    found = service_of(request).registry.find(model, version)
    await _call(request, lambda reviews: reviews.store.lift(found.name, found.version))


async def _call(request: Request, work: Callable[["Reviews"], T]) -> T:
    if (reviews := service_of(request).reviews) is None:
        raise RequestError("This server keeps no images. Start it with --store.", status=404, code="no_store")
    return await reviews.call(lambda: work(reviews))


async def _body(request: Request, kind: type[Body]) -> Body:
    """FastAPI would read it with no limit on its size or its time."""
    async with received(request) as (body, _):
        advice = f"Send a JSON object with {', '.join(kind.model_fields)}."
        return validated(kind, parse_json_object(body, 100, advice), advice)
