"""Dynamic batching with no timer: a batch is whatever arrived while the last one ran."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ap2serve.errors import GpuLostError
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.methods import Method
from ap2serve.serving.logs import logger
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.watchdog import Watchdog

Inputs = NDArray[np.uint8] | NDArray[np.float32]  # pixels, a normalised tensor, or a regression's rows

# A batch cannot be interrupted, so a dear model gets small ones. It gains next to nothing from large ones.
_BATCH_S = 0.05


@dataclass(slots=True, eq=False)
class _Job:
    model: Model
    options: Options
    inputs: Inputs
    key: Hashable  # jobs with equal keys may share a batch
    future: asyncio.Future[Answers]
    queued_at: float = field(default_factory=time.perf_counter)


class Batcher:
    """Runs jobs on threads of its own, oldest first. A job whose caller was cancelled is dropped."""

    def __init__(self, name: str, threads: int, max_batch: int, metrics: Metrics, watchdog: Watchdog) -> None:
        self._max_batch = max_batch
        self._metrics, self._watchdog = metrics, watchdog
        self._seconds_an_image: WeakKeyDictionary[Model, tuple[float, ...]] = WeakKeyDictionary()
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def batch_limit(self, model: Model) -> int:
        """By the best of the last few batches, so that one slow pass does not shrink the next."""
        least_s = min(self._seconds_an_image.get(model, ()), default=0)
        return max(1, min(self._max_batch, int(_BATCH_S / least_s))) if least_s else self._max_batch

    async def submit(self, model: Model, options: Options, inputs: Inputs) -> Answers:
        future: asyncio.Future[Answers] = asyncio.get_running_loop().create_future()
        # Sampling fills its own batches, and runs alone so that it can be stopped alone.
        shared = (model, inputs.dtype, options.batch_key)
        job = _Job(model, options, inputs, future if options.samples else shared, future)
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        try:
            return await future
        except asyncio.CancelledError:
            with self._changed, suppress(ValueError):  # it may be running already
                self._jobs.remove(job)
            raise

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(5 / len(self._threads))  # it may be stuck

    def _work(self) -> None:
        while not self._closed:
            try:
                self._run_next()
            except BaseException:  # every later request depends on this thread
                logger.exception("A batch failed outside the model")

    def _run_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if self._closed:
                return
            batch = self._take_batch()
        began = time.perf_counter()
        outcomes: list[Answers | Exception] = [RuntimeError("The batch was abandoned.") for _ in batch]
        try:
            with self._watchdog.watching():
                outcomes = self._run(batch, lambda: self._closed or all(j.future.cancelled() for j in batch))
            self._observe(batch, outcomes, began)
        finally:
            batch[0].future.get_loop().call_soon_threadsafe(_deliver, batch, outcomes)

    def _observe(self, batch: list[_Job], outcomes: list[Answers | Exception], began: float) -> None:
        model, options, size = batch[0].model, batch[0].options, sum(len(job.inputs) for job in batch)
        method = options.method.family
        for job in batch:
            self._metrics.queue_seconds(model.name, method).observe(began - job.queued_at)
        if not isinstance(answers := outcomes[0], Answers):
            return
        self._metrics.batch_size(model.name, method).observe(size)
        for name, ms in answers.timings_ms.items():
            self._metrics.run_seconds(model.name, Method(name).family).observe(ms / 1000)
        if not options.samples:
            earlier = self._seconds_an_image.get(model, ())
            self._seconds_an_image[model] = (sum(answers.timings_ms.values()) / 1000 / size, *earlier[:7])

    def _take_batch(self) -> list[_Job]:
        batch = [self._jobs.popleft()]
        room = self.batch_limit(batch[0].model) - len(batch[0].inputs)
        passed_over = []
        while self._jobs and room > 0:
            job = self._jobs.popleft()
            if job.key == batch[0].key and len(job.inputs) <= room:
                batch.append(job)
                room -= len(job.inputs)
            else:
                passed_over.append(job)
        self._jobs.extendleft(reversed(passed_over))
        return batch

    def _run(self, batch: list[_Job], cancelled: Callable[[], bool]) -> list[Answers | Exception]:
        model, options = batch[0].model, batch[0].options
        try:
            inputs: NDArray[Any] = np.concatenate([job.inputs for job in batch])
            answers = model.answer(inputs, options, cancelled)
        except GpuLostError as error:
            self._watchdog.fail(str(error))
            return [GpuLostError(str(error)) for _ in batch]
        except Exception as error:
            if len(batch) == 1:
                return [error]
            # One bad input must not fail its neighbours.
            return [outcome for job in batch for outcome in self._run([job], cancelled)]
        if len(batch) == 1:
            return [answers]
        ends = accumulate((len(job.inputs) for job in batch), initial=0)
        return [answers.rows(start, stop) for start, stop in pairwise(ends)]


def _deliver(batch: list[_Job], outcomes: list[Answers | Exception]) -> None:
    for job, outcome in zip(batch, outcomes, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
