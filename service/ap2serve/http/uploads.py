"""The images and options in a `/predict` body: a form, JSON, or one image."""

import itertools
import math
import re
import threading

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from ap2serve.errors import LimitError
from ap2serve.http.encodings import decode_base64, parse_json_object
from ap2serve.http.errors import RequestError
from ap2serve.serving.admission import check_image_count
from ap2serve.serving.decoding import Upload
from ap2serve.text import counted, quoted

_ROOM_FOR_OPTIONS = 64
_NEVER_ON_DISK = {"MAX_MEMORY_FILE_SIZE": math.inf}
# A brace or bracket after any spaces, byte order mark, and the zeros of UTF-16. No image begins so.
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff\0)?(?:\s\0?){0,4096}[{\[]")
_FORM_START = re.compile(rb"--([ -~]{1,200})\r\n")

Submission = tuple[list[Upload], list[tuple[str, object]]]  # the images, and the options


def parse_body(body: bytes, content_type: bytes, max_images: int) -> Submission:
    """The content decides, since clients often send a wrong Content-Type or none."""
    if not body:
        return [], []
    if _JSON_START.match(body):
        return _from_json(body, max_images)
    if boundary := _boundary(body, content_type):
        return _from_form(body, boundary, max_images)
    if body.startswith(b"@"):
        raise RequestError("The body is a file's name, not its content. With curl, use --data-binary @FILE.")
    return [Upload("image-0", body)], []


def _boundary(body: bytes, content_type: bytes) -> bytes | None:
    if first_line := _FORM_START.match(body):
        return first_line[1].removesuffix(b"--") if first_line.end() == len(body) else first_line[1]
    declared = parse_options_header(content_type)[1].get(b"boundary")
    return declared if declared and b"--" + declared in body[:4096] else None


def _from_json(body: bytes, max_images: int) -> Submission:
    # A data: URL has a comma of its own.
    max_values = 2 * max_images + _ROOM_FOR_OPTIONS
    fields = parse_json_object(
        body, max_values, f"Send at most {counted(max_images, 'image')}, each as one base64 string."
    )
    if "image" in fields or "file" in fields:
        raise RequestError('In JSON, images go under the key `images`: {"images": ["<base64>"]}.')
    images = fields.pop("images", [])
    images = images if isinstance(images, list) else [images]
    check_image_count(len(images), max_images)
    uploads = [Upload(f"image-{i}", decode_base64(text, f"image-{i}", i)) for i, text in enumerate(images)]
    return uploads, list(fields.items())


def _from_form(body: bytes, boundary: bytes, max_images: int) -> Submission:
    uploads: list[Upload] = []
    options: list[tuple[str, object]] = []
    parts, ended = itertools.count(1), threading.Event()

    def take(part: Field | File) -> None:
        if next(parts) > max_images + _ROOM_FOR_OPTIONS:
            message = (
                f"The form has more than {counted(max_images, 'file')}. Split it, or raise --max-images."
            )
            raise LimitError(message, code="too_many_images")
        field, filename = (part.field_name or b"").decode(errors="replace"), None
        if isinstance(part, File):
            part.file_object.seek(0)
            filename, data = (part.file_name or b"").decode(errors="replace"), part.file_object.read()
            part.close()
        else:
            data = part.value or b""
        if field == "file":
            if filename is None and data and data.isascii():
                raise RequestError("The field `file` holds text, not a file. With curl, write -F file=@FILE.")
            if data or filename:  # a browser sends a file input that was left empty, too
                uploads.append(Upload(filename or f"image-{len(uploads)}", data))
        elif filename:
            raise RequestError(f"{quoted(filename)} came in the field {quoted(field)}. Put files in `file`.")
        else:
            options.append((field, data[:1024].decode(errors="replace")))

    try:
        FormParser("multipart/form-data", take, take, ended.set, boundary, config=_NEVER_ON_DISK).write(body)
    except FormParserError as error:
        raise RequestError(f"The multipart body is malformed: {error}.", code="invalid_form") from None
    if not ended.is_set():
        raise RequestError("The multipart body ends before its closing boundary.", code="invalid_form")
    return uploads, options
