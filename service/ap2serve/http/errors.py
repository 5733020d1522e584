"""Errors of HTTP itself, and the one JSON shape that every error takes."""

import json
import traceback

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from ap2serve.errors import Ap2Error
from ap2serve.serving.logs import logger
from ap2serve.text import quoted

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


def reported(scope: Scope, raised: Exception) -> Response:
    """The reply for whatever was raised, which is also counted and put in the request's log line."""
    error = _explained(scope, raised)
    scope["app"].state.service.metrics.errors(error.code).inc()
    scope["ap2.log"].update(code=error.code, error=str(error))
    # The frames hold the body, in cycles that would last until the next full garbage collection.
    cause: BaseException | None = raised
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    response = error_response(error)
    response.headers.update(getattr(raised, "headers", None) or {})  # such as the methods that a route allows
    return response


def _explained(scope: Scope, error: Exception) -> Ap2Error:
    match error:
        case Ap2Error():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            return RequestError(f"{quoted(first['loc'][-1])} is invalid: {first['msg']}.")
        case HTTPException(status_code=404):
            return RequestError("There is no such route. See /docs.", status=404, code="not_found")
        case HTTPException(status_code=405):
            message = f"This route does not take {scope['method']}. See /docs."
            return RequestError(message, status=405, code="method_not_allowed")
        case HTTPException():
            return RequestError(f"{error.detail}.", status=error.status_code)
    logger.exception("Unexpected error in request %s", scope["ap2.log"]["request_id"])
    message = "The server failed. Its log has the cause, under the id in this reply's X-Request-Id header."
    return RequestError(message, status=500, code="internal_error")
