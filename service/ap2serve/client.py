"""The replies of `Predictor`, from a server."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import urllib3

from ap2serve.api import several, taking_options
from ap2serve.errors import Ap2Error, ImageError, OptionError, counted_as
from ap2serve.images.loading import ImageSource, as_file
from ap2serve.inference.files import BATCH_SIZE, name_of
from ap2serve.inference.options import OPTIONS, Options, as_text, parse_options
from ap2serve.tasks.replies import Reply

_BATCH_BYTES = 8_000_000
_TOO_MUCH_AT_ONCE = ("too_many_images", "body_too_large")

_Upload = tuple[int, str, bytes]  # its place among the images, its name, and the file


class Client:
    """A server's classifiers. Safe to share between threads."""

    def __init__(
        self, url: str, api_key: str | None = None, *, timeout_s: float = 120, retries: int = 30
    ) -> None:
        """`retries` is how often a request is sent again while the server answers with `Retry-After`."""
        if not re.fullmatch(r"https?://[^/@?#\s]+[^@?#\s]*", url):
            raise OptionError("The URL must be like http://localhost:8000. Give a key as api_key.")
        key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise OptionError("api_key is not one key. A key is printable ASCII with no space.")
        self._url = url.rstrip("/")
        self._pool = urllib3.PoolManager(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout_s,
            retries=urllib3.Retry(
                retries, connect=2, read=2, other=0, allowed_methods=None, raise_on_status=False
            ),
            maxsize=16,
        )

    @taking_options(OPTIONS)
    def predict(self, images: ImageSource | Iterable[ImageSource], **given: Any) -> Reply:
        """As `Predictor.predict`, and with `model` and `version`. One version answers all the images."""
        options, replies = parse_options(given.items()).seeded(), list[Reply]()
        for batch in _batches(several(images)):
            pending = [batch]
            while pending:
                uploads = pending.pop()
                try:
                    replies.append(self._ask(uploads, options))
                except Ap2Error as error:
                    if error.code not in _TOO_MUCH_AT_ONCE:
                        raise
                    if len(uploads) == 1:
                        error.index = uploads[0][0]
                        raise
                    pending += [uploads[len(uploads) // 2 :], uploads[: len(uploads) // 2]]
                else:
                    pinned = {"model": replies[0].model, "version": int(replies[0].version)}
                    options = options.model_copy(update=pinned)
        if not replies:
            raise ImageError("There are no images. Pass at least one.", code="no_images")
        predictions = [prediction for reply in replies for prediction in reply.predictions]
        timings_ms = {m: round(sum(reply.timings_ms[m] for reply in replies), 3) for m in options.methods}
        return replies[0].model_copy(update={"predictions": predictions, "timings_ms": timings_ms})

    def _ask(self, uploads: list[_Upload], options: Options) -> Reply:
        fields: list[tuple[str, Any]] = [("file", (name, content)) for _, name, content in uploads]
        given = options.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        fields += [(option, str(as_text(value))) for option, value in given.items()]
        try:
            response = self._pool.request("POST", f"{self._url}/predict", fields=fields, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            message = (
                f"{self._url} does not answer: {getattr(error, 'reason', error)}. Check that it is running."
            )
            raise Ap2Error(message, code="unreachable") from error
        with counted_as([index for index, _, _ in uploads]):
            reply = self._read(response)
        for prediction, (_, name, _) in zip(reply.predictions, uploads, strict=True):
            for estimate in (prediction, *prediction.comparisons.values()):
                estimate.name = name  # a form cannot carry every name as it is
        return reply

    def _read(self, response: urllib3.BaseHTTPResponse) -> Reply:
        try:
            if response.status == 200:
                return Reply.model_validate_json(response.data)
            body = response.json()
            error = Ap2Error(body["error"], code=body["code"], index=body.get("index"))
        except (ValueError, KeyError, TypeError):
            error = Ap2Error(
                f"{self._url} answered with status {response.status}, but not as ap2serve does. "
                "Check the URL, and any proxy before the server.",
                code="body_too_large" if response.status == 413 else "unreachable",
            )
        error.status = response.status
        raise error


def _batches(images: Iterable[ImageSource]) -> Iterator[list[_Upload]]:
    batch: list[_Upload] = []
    for index, source in enumerate(images):
        name = name_of(source, index)
        try:
            batch.append((index, name, as_file(source, name)))
        except Ap2Error as error:
            error.index = index
            raise
        if len(batch) == BATCH_SIZE or sum(len(content) for _, _, content in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
