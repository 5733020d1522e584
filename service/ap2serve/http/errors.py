"""Errors of HTTP itself, and the one JSON shape that every error takes."""

import json

from pydantic import BaseModel, Field
from starlette.responses import Response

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
