"""A request's way from images to answers: limits, a place in the queue, decoding and batching."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from ap2serve.backend.devices import Device
from ap2serve.errors import ImageError, LimitError, OptionError, counted_as
from ap2serve.format.preprocessing import Preprocessing
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.serving.batching import Batcher, Inputs
from ap2serve.serving.deadlines import Deadline, Forecast, OverloadError
from ap2serve.serving.decoding import Decoder, Upload
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.settings import Settings
from ap2serve.serving.watchdog import Watchdog
from ap2serve.tasks.image_task import ImageTask
from ap2serve.text import counted

# A sampling request goes to the back of its queue after about so many samples, so long ones take turns.
_SAMPLES_A_TURN = 1000


def queue_full() -> OverloadError:
    return OverloadError("The queue is full. Try again shortly, add replicas, or raise --max-queue.")


class Pipeline:
    """Used from the event loop only."""

    def __init__(self, settings: Settings, device: Device, metrics: Metrics, watchdog: Watchdog) -> None:
        self.decoder = Decoder(device.threads, settings.max_megapixels, watchdog)
        self._settings = settings
        self._metrics = metrics
        self._forecast = Forecast()
        max_batch = settings.max_batch or device.batch_size
        # Sampling has its own thread and only part of the queue, so it cannot shut one-pass requests out.
        self._one_pass = Batcher("ap2-one-pass", max_batch, metrics, watchdog)
        self._sampling = Batcher("ap2-sampling", max_batch, metrics, watchdog)
        self._max_sampling_depth = max(1, settings.max_queue // 2)
        self._depth = self._sampling_depth = self._expected = 0
        metrics.queue_capacity.set(settings.max_queue)

    def check_room(self) -> None:
        if self._depth >= self._settings.max_queue:
            raise queue_full()

    def expect(self) -> bool:
        """Whether a request that is just arriving will find room, after the others of this round of the loop."""
        if self._depth + self._expected >= self._settings.max_queue:
            return False
        if not self._expected:
            asyncio.get_running_loop().call_soon(self._end_round)
        self._expected += 1
        return True

    async def answer(
        self,
        model: Model,
        options: Options,
        images: Sequence[Upload] | NDArray[np.float32],
        deadline: Deadline,
        preprocessing: Preprocessing | None = None,
    ) -> Answers:
        """`images` are encoded files, a tensor that is already preprocessed, or a regression's rows."""
        self._check_request(len(images), options)
        model.task.check_options(options)
        batcher = self._sampling if options.samples else self._one_pass
        samples_limit = max(1, _SAMPLES_A_TURN // options.samples) if options.samples else len(images)
        parts, decode_s, done, photo = [], 0.0, 0, False
        reasons: list[str | None] = []
        with self.place(sampling=options.samples > 0), self._forecast.following(deadline):
            # A batch at a time, so that a request holds few decoded images and lets others in between.
            while left := len(images) - done:
                self._forecast.enter(deadline, (model, options.methods, photo), left)
                step = min(left, batcher.batch_limit(model), samples_limit)
                began = time.perf_counter()
                inputs: Inputs
                if isinstance(images, np.ndarray):
                    inputs = images[done : done + step]
                else:
                    preprocessing = preprocessing or model.task.expect(ImageTask).manifest.preprocessing
                    pictures = await self.decoder.small(images, range(done, done + step), preprocessing)
                    photo = not pictures
                    self._forecast.enter(deadline, (model, options.methods, photo), left)
                    pictures = pictures or [await self.decoder.photo(images, done, preprocessing)]
                    inputs = np.array([picture.pixels for picture in pictures])
                    reasons += [picture.review_reason for picture in pictures]
                decode_s += time.perf_counter() - began
                with counted_as(range(done, len(images))):
                    parts.append(await batcher.submit(model, options, inputs, photo=photo))
                done += len(inputs)
                self._forecast.advance(deadline, len(inputs))
        self._metrics.decode_seconds(model.name).observe(decode_s)
        return Answers.joined(parts).reviewed(reasons)

    @contextmanager
    def place(self, *, sampling: bool = False) -> Iterator[None]:
        """Holds one of the queue's places."""
        self.check_room()
        if sampling and self._sampling_depth >= self._max_sampling_depth:
            raise OverloadError("The queue for mc-N is full. Try again shortly, or use ap2.")
        self._count(1, sampling)
        try:
            yield
        finally:
            self._count(-1, sampling)

    def close(self) -> None:
        for part in (self._one_pass, self._sampling, self.decoder):
            part.close()

    def _end_round(self) -> None:
        self._expected = 0

    def _count(self, change: int, sampling: bool) -> None:
        self._depth += change
        self._sampling_depth += change * sampling
        self._metrics.queue_depth.set(self._depth)

    def _check_request(self, count: int, options: Options) -> None:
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


def check_image_count(count: int, max_images: int, thing: str = "image") -> None:
    if count > max_images:
        raise LimitError(
            f"The request has more than {counted(max_images, thing)}. Split it, or raise --max-images.",
            code="too_many_images",
        )
