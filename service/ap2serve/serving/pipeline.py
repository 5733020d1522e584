"""An admitted request's way from images to answers: decoding and batching."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import counted_as
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.serving.batching import Batcher, Inputs
from ap2serve.serving.deadlines import Deadline, Forecast
from ap2serve.serving.decoding import Decoder, Upload
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.watchdog import Watchdog

# A sampling request goes to the back of its queue after about so many samples, so long ones take turns.
_SAMPLES_A_TURN = 1000


class InferRequest(NamedTuple):
    """What a client asks of a model, whichever route it came by."""

    model: Model
    options: Options
    inputs: Sequence[Upload] | NDArray[np.float32]  # files, a preprocessed tensor, or a regression's rows
    deadline: Deadline
    is_preview: bool = False  # the web page's view of a picture: cropped already, and no real traffic

    @property
    def preprocessing(self) -> Preprocessing:
        self.model.task.check_reads("image")
        preprocessing: Preprocessing = self.model.manifest.preprocessing
        return preprocessing.model_copy(update={"resize": None}) if self.is_preview else preprocessing


class Pipeline:
    """Used from the event loop only."""

    def __init__(self, decoder: Decoder, max_batch: int, metrics: Metrics, watchdog: Watchdog) -> None:
        self._decoder, self._metrics, self._forecast = decoder, metrics, Forecast()
        self._new_batcher = partial(Batcher, max_batch=max_batch, metrics=metrics, watchdog=watchdog)
        self._batchers: dict[tuple[str, int], Batcher] = {}

    async def answer(self, request: InferRequest) -> Answers:
        """The forecast ends the request once it is bound to be late."""
        try:
            return await self._answer(request, self._forecast)
        finally:
            self._forecast.leave(request.deadline)

    async def _answer(self, request: InferRequest, forecast: Forecast) -> Answers:
        model, options, images, deadline = request.model, request.options, request.inputs, request.deadline
        samples_limit = max(1, _SAMPLES_A_TURN // options.samples) if options.samples else len(images)
        parts, decode_s, done, photo = [], 0.0, 0, False
        reasons: list[str | None] = []
        # A batch at a time, so that a request holds few decoded images and lets others in between.
        while left := len(images) - done:
            forecast.enter(deadline, (model, options.methods, photo), left)
            step = min(left, self._batcher(request, photo).batch_limit(model), samples_limit)
            began = time.perf_counter()
            inputs: Inputs
            if isinstance(images, np.ndarray):
                inputs = images[done : done + step]
            else:
                pictures = await self._decoder.small(images, range(done, done + step), request.preprocessing)
                photo = not pictures
                forecast.enter(deadline, (model, options.methods, photo), left)
                pictures = pictures or [await self._decoder.photo(images, done, request.preprocessing)]
                inputs = np.array([picture.pixels for picture in pictures])
                reasons += [picture.review_reason for picture in pictures]
            decode_s += time.perf_counter() - began
            with counted_as(range(done, len(images))):
                parts.append(await self._batcher(request, photo).submit(model, options, inputs))
            done += len(inputs)
            forecast.advance(deadline, len(inputs))
        self._metrics.decode_seconds(model.name).observe(decode_s)
        return Answers.joined(parts).reviewed(reasons)

    def _batcher(self, request: InferRequest, photo: bool) -> Batcher:
        """Sampling and photos have threads of their own, so neither can hold quick requests up.

        A large model leaves cores idle between the nodes of a pass, so on a CPU it runs a pass for each.
        """
        device = request.model.runtime.device
        name = "ap2-sampling" if request.options.samples else "ap2-photos" if photo else "ap2-one-pass"
        threads = 1 if device.spins or device.name != "cpu" or request.options.samples else device.threads
        if (name, threads) not in self._batchers:
            self._batchers[name, threads] = self._new_batcher(name, threads)
        return self._batchers[name, threads]

    def close(self) -> None:
        for batcher in self._batchers.values():
            batcher.close()
