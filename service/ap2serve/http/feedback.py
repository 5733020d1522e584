"""`POST /feedback`."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from ap2serve.http import openapi
from ap2serve.http.encodings import parse_json_object, validated
from ap2serve.http.exchange import received, service_of
from ap2serve.inference.model import Model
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
_ADVICE = "Send a reply of /predict, with the true classes' names in `labels`."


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
    response_model_exclude_none=True,
    responses=openapi.errors(400, 401, 404, 408, 413, 415, 503, 504),
    openapi_extra=openapi.json_body(Feedback),
)
async def feedback(request: Request) -> Counted:
    """Counts earlier predictions against their true labels, for the metrics.

    Send a reply of `/predict` back, with `labels` added. A request that is refused counts nothing.
    """
    service = service_of(request)
    async with received(request) as (body, _):
        with service.admission.slot():
            model, given, verdict = await service.decoder.run(
                lambda: _judged(body, service.registry), len(body)
            )
    service.metrics.feedback.count(model, verdict, given.options)
    labels, accepted, sets = (total(verdict[checked]) for checked in ("label", "max_error", "coverage"))
    request.scope["ap2.log"].update(model=model.name, images=labels.images)
    return Counted(
        model=model.name, labels=labels, accepted=accepted, sets=sets, missed=verdict.get("max_miss") or None
    )


def _judged(body: bytes, registry: Registry) -> tuple[Model, Feedback, Verdict]:
    fields = parse_json_object(body, _MAX_VALUES, "Send fewer predictions, or leave out their probabilities.")
    # The model comes first: another task's reply is not malformed, but cannot be judged.
    named = validated(Addressed, fields, _ADVICE, FeedbackError.code)
    newest = registry.find(named.model)
    model = registry.models.get(newest.name, {}).get(named.version or newest.version, newest)
    require_classification(model)
    given = validated(Feedback, fields, _ADVICE, FeedbackError.code)
    return model, given, judge(given, model)
