"""JSON and base64, as clients really write them."""

import json
from contextlib import suppress
from typing import Any, TypeVar

import pybase64
from pydantic import BaseModel, ValidationError

from ap2serve.errors import ImageError, LimitError, first_problem
from ap2serve.http.errors import RequestError
from ap2serve.text import quoted

Body = TypeVar("Body", bound=BaseModel)

# Not strict: a shell pastes base64 into a string with its line breaks unescaped.
_DECODER = json.JSONDecoder(strict=False)
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def parse_json_object(data: bytes, max_values: int, advice: str) -> dict[str, Any]:
    # A parsed value takes up to thirty times its bytes, so values are counted first.
    marks = (data.count(mark, 0, data.rfind(mark) + 1) for mark in b",[{")  # `rfind` skips base64 faster
    if len(data) > max_values and sum(marks) > max_values:
        raise LimitError(f"The JSON has more than {max_values} values. {advice}", code="body_too_large")
    try:
        parsed = _DECODER.decode(data.decode(json.detect_encoding(data)))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise RequestError("The JSON must be an object, in braces.", code="invalid_json")
    return parsed


def validated(kind: type[Body], fields: object, advice: str = "", code: str | None = None) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        _, path, problem = first_problem(error)
        message = f"The body is invalid at {quoted(path)}: {problem}. {advice}"
        raise RequestError(message.strip(), code=code) from None


def decode_base64(text: object, name: str, index: int) -> bytes:
    """Standard or URL-safe, with or without padding, line breaks or a `data:` prefix."""
    if not isinstance(text, str):
        raise ImageError(f"{name} must be a base64 string.", code="invalid_base64", index=index)
    start = text[:256].lstrip().lower()
    if start.startswith("data:"):
        text = text.partition(",")[2]
    elif "://" in start:
        message = f"{name} is a URL, and none is ever fetched. Send the file's bytes in base64."
        raise ImageError(message, code="invalid_base64", index=index)
    with suppress(ValueError):  # the usual spelling needs no copy; binascii would take 15 ms for a photo
        return pybase64.b64decode(text, validate=True)
    try:
        letters = text.encode("ascii").translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        message = f"{name} is not valid base64. Encode the file's bytes, not its name."
        raise ImageError(message, code="invalid_base64", index=index) from None
