"""`POST /feedback`."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, ValidationError

from ap2serve.errors import first_problem
from ap2serve.http import openapi
from ap2serve.http.encodings import parse_json_object
from ap2serve.http.exchange import received, service_of
from ap2serve.serving.feedback import (
    Addressed,
    Feedback,
    FeedbackError,
    Tally,
    Verdict,
    judge,
    require_classification,
    total,
)
from ap2serve.serving.registry import Registry

router = APIRouter(tags=["Predict"])

_MAX_VALUES = 1_500_000  # a whole reply for 256 images of 1,000 classes
_BODY = {"application/json": {"schema": {"$ref": "#/components/schemas/Feedback"}}}


class Counted(BaseModel):
    model: str
    labels: Tally = Field(description="The predictions that had a true label, and the wrong ones.")
    accepted: Tally = Field(description="The same, of those that were accepted.")
    sets: Tally = Field(description="The prediction sets, and those without the true class.")
    missed: dict[str, Tally] | None = Field(
        None, description="With `max_miss`, each class's images, and those accepted under another label."
    )


@router.post(
    "/feedback",
    response_model=Counted,
    responses=openapi.errors(400, 401, 404, 408, 413, 415, 503, 504),
    openapi_extra={"requestBody": {"required": True, "content": _BODY}},
)
async def feedback(request: Request) -> Response:
    """Counts earlier predictions against their true labels, for the metrics.

    Send a reply of `/predict` back, with `labels` added. A request that is refused counts nothing.
    """
    service = service_of(request)
    async with received(request) as (body, _):
        with service.admission.slot():
            name, given, verdict = await service.decoder.run(
                lambda: _judged(body, service.registry), len(body)
            )
    service.metrics.feedback.count(name, verdict, given.options)
    labels, sets = total(verdict.labels.values()), total(verdict.sets.values())
    request.scope["ap2.log"].update(model=name, images=labels.images)
    counted = Counted(
        model=name, labels=labels, accepted=verdict.accepted, sets=sets, missed=verdict.missed or None
    )
    return Response(counted.model_dump_json(exclude_none=True), media_type="application/json")


def _judged(body: bytes, registry: Registry) -> tuple[str, Feedback, Verdict]:
    fields = parse_json_object(body, _MAX_VALUES, "Send fewer predictions, or leave out their probabilities.")
    try:
        # The model comes first: another task's reply is not malformed, but cannot be judged.
        named = Addressed.model_validate(fields)
        newest = registry.find(named.model)
        model = registry.models.get(newest.name, {}).get(named.version or newest.version, newest)
        require_classification(model)
        given = Feedback.model_validate(fields)
    except ValidationError as error:
        problem = first_problem(error)
        raise FeedbackError(
            f"The feedback is invalid at {problem.path}: {problem.message}. "
            "Send a reply of /predict, with the true classes' names in `labels`."
        ) from None
    return model.name, given, judge(given, model)
