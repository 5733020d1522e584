"""Dynamic batching with no timer: a batch is whatever arrived while the last one ran."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.format.graphs import family
from ap2serve.inference.model import Answers, Model
from ap2serve.inference.options import Options
from ap2serve.serving.metrics import Metrics

Inputs = NDArray[np.uint8] | NDArray[np.float32]  # pixels, a normalised tensor, or a regression's rows


@dataclass(slots=True, eq=False)
class _Job:
    model: Model
    options: Options
    inputs: Inputs
    key: Hashable  # jobs with equal keys may share a batch
    future: asyncio.Future[Answers]
    queued_at: float = field(default_factory=time.perf_counter)


class Batcher:
    """Runs jobs on a thread of its own, oldest first. A job whose caller was cancelled is dropped."""

    def __init__(self, name: str, max_batch: int, metrics: Metrics) -> None:
        self._max_batch = max_batch
        self._metrics = metrics
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    async def submit(self, model: Model, options: Options, inputs: Inputs) -> Answers:
        future: asyncio.Future[Answers] = asyncio.get_running_loop().create_future()
        # Sampling fills its own batches, and runs alone so that it can be stopped alone.
        shared = (
            model,
            inputs.dtype,
            options.methods,
            options.calibration,
            options.input_variance,
            options.coverage,
            options.top_k,
        )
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
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if self._closed:
                return False
            batch = self._take_batch()
        now = time.perf_counter()
        waited = self._metrics.queue_seconds(batch[0].model.name, family(batch[0].options.method))
        for job in batch:
            waited.observe(now - job.queued_at)
        outcomes = self._run(batch, lambda: self._closed or all(job.future.cancelled() for job in batch))
        batch[0].future.get_loop().call_soon_threadsafe(_deliver, batch, outcomes)
        return True

    def _take_batch(self) -> list[_Job]:
        batch = [self._jobs.popleft()]
        room = self._max_batch - len(batch[0].inputs)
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
        except Exception as error:
            if len(batch) == 1:
                return [error]
            # One bad input must not fail its neighbours.
            return [outcome for job in batch for outcome in self._run([job], cancelled)]
        self._metrics.batch_size(model.name, family(options.method)).observe(len(inputs))
        for method, ms in answers.timings_ms.items():
            self._metrics.run_seconds(model.name, family(method)).observe(ms / 1000)
        if len(batch) == 1:
            return [answers]
        outcomes: list[Answers | Exception] = []
        start = 0
        for job in batch:
            outcomes.append(answers.rows(start, start + len(job.inputs)))
            start += len(job.inputs)
        return outcomes


def _deliver(batch: list[_Job], outcomes: list[Answers | Exception]) -> None:
    for job, outcome in zip(batch, outcomes, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
