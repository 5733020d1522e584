"""Admitting work, or refusing it for its size, or for lack of room."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ap2serve.errors import ImageError, LimitError, OptionError
from ap2serve.inference.options import Options
from ap2serve.serving.deadlines import OverloadError
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.settings import Settings
from ap2serve.text import counted

QUEUE_FULL = "The queue is full. Try again shortly, add replicas, or raise --max-queue."
# All bodies together may hold this many times the limit of one. Small ones are never refused for that.
_BODIES_HELD = 4
SMALL_BODY_BYTES = 65_536


class Admission:
    """Used from the event loop only."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.queue_depth = 0
        self._settings = settings
        self._sampling_depth = self._expected = self._body_bytes = 0
        metrics.queue_depth.set_function(lambda: self.queue_depth)
        metrics.queue_capacity.set(settings.max_queue)

    def expect(self) -> bool:
        """Whether a request that is just arriving will find room, after the others of this round of the loop."""
        if self.queue_depth + self._expected >= self._settings.max_queue:
            return False
        if not self._expected:
            asyncio.get_running_loop().call_soon(setattr, self, "_expected", 0)
        self._expected += 1
        return True

    @contextmanager
    def body(self, announced_bytes: int) -> Iterator[Callable[[int], int]]:
        """Admits an upload. The function takes the size of each piece that arrives, and gives the total."""
        held = 0

        def arrived(size: int) -> int:
            nonlocal held
            self._check_body(held + size, self._body_bytes - held)
            held, self._body_bytes = held + size, self._body_bytes + size
            return held

        self._check_room()
        self._check_body(announced_bytes, self._body_bytes)
        try:
            yield arrived
        finally:
            self._body_bytes -= held

    def inference(self, count: int, options: Options) -> AbstractContextManager[None]:
        """Admits `count` images or rows."""
        if count == 0:
            raise ImageError(
                "The request has no image. Send files in the field `file`, one image as the body, "
                'or JSON such as {"images": ["<base64>"]}.',
                code="no_images",
            )
        check_image_count(count, self._settings.max_images)
        if options.samples > self._settings.max_samples:
            raise OptionError(
                f"The request asks for {counted(options.samples, 'sample')} of each image; the limit is "
                f"{self._settings.max_samples}. Ask for fewer, or raise --max-samples.",
                code="too_many_samples",
            )
        return self.slot(sampling=options.samples > 0)

    @contextmanager
    def slot(self, *, sampling: bool = False) -> Iterator[None]:
        """Holds a slot in the queue. Sampling gets half of them, so it cannot shut one-pass requests out."""
        self._check_room()
        if sampling and self._sampling_depth >= max(1, self._settings.max_queue // 2):
            raise OverloadError("The queue for mc-N is full. Try again shortly, or use ap2.")
        self.queue_depth += 1
        self._sampling_depth += sampling
        try:
            yield
        finally:
            self.queue_depth -= 1
            self._sampling_depth -= sampling

    def _check_room(self) -> None:
        if self.queue_depth >= self._settings.max_queue:
            raise OverloadError(QUEUE_FULL)

    def _check_body(self, size: int, other_bodies: int) -> None:
        if size > self._settings.max_body_bytes:
            raise LimitError(
                f"The body is over the limit of {self._settings.max_body_mb:g} MB. "
                "Send fewer or smaller images, or raise --max-body-mb.",
                code="body_too_large",
            )
        if size > SMALL_BODY_BYTES and other_bodies + size > _BODIES_HELD * self._settings.max_body_bytes:
            raise OverloadError("Too many large uploads are in progress. Try again shortly.")


def check_image_count(count: int, max_images: int, thing: str = "image") -> None:
    if count > max_images:
        raise LimitError(
            f"The request has more than {counted(max_images, thing)}. Split it, or raise --max-images.",
            code="too_many_images",
        )
