"""Errors of HTTP itself, and the one JSON shape that every error takes."""

import json
import traceback

from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.types import Scope

from ap2serve.errors import Ap2Error

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class RequestError(Ap2Error):
    """The request is malformed, or cannot be answered as it was sent."""

    code = "invalid_request"

    def __init__(self, message: str, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status


class ErrorReply(BaseModel):
    error: str = Field(description="The cause and the way out, for people.")
    code: str = Field(description="A stable word, for programs.", examples=["invalid_image"])
    index: int | None = Field(None, description="The image at fault, counted from 0, where there is one.")


def error_response(error: Ap2Error) -> Response:
    fields = {"error": str(error), "code": error.code} | (
        {} if error.index is None else {"index": error.index}
    )
    return Response(json.dumps(fields), error.status, _HEADERS.get(error.status), "application/json")


def reported(scope: Scope, error: Ap2Error) -> Response:
    """The reply for `error`, which is also counted and put in the request's log line."""
    scope["app"].state.service.metrics.errors(error.code).inc()
    scope["ap2.log"].update(code=error.code, error=str(error))
    # The frames hold the body, in cycles that would last until the next full garbage collection.
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error_response(error)
