"""A worker's use of the store. A prediction never waits for it: a thread writes, and reads the stops."""

import asyncio
import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np
from prometheus_client import Metric

from ap2serve.errors import Ap2Error
from ap2serve.images.png import as_png
from ap2serve.inference.model import Answers
from ap2serve.inference.task import RANKING
from ap2serve.promises.decisions import ACCEPT, REVIEW
from ap2serve.review.database import StoreError
from ap2serve.review.records import Entry, ModelStatus
from ap2serve.review.store import NotStoredError, Store
from ap2serve.serving.decoding import Decoder
from ap2serve.serving.defaults import why_no_decisions
from ap2serve.serving.logs import log
from ap2serve.serving.metrics import Metrics, store_gauges
from ap2serve.serving.pipeline import InferRequest
from ap2serve.serving.registry import Registry
from ap2serve.serving.settings import Settings
from ap2serve.text import printable

T = TypeVar("T")

_SYNC_S, _SCRAPE_S, _CALL_S = 0.25, 2, 10
_DROP_EVERY_S = 60  # while nothing is added
_UNWRITTEN_BYTES = 128e6  # half of them are for audits alone
_ENTRY_BYTES = 5000  # so that tiny files have a limit too
_WRITES_AT_ONCE = 1000
_HASHING_SPEEDUP = 8  # over parsing, so that an ordinary photo is spared the way to a thread
_SHORT_LIST = 9  # a digit each
_STOPS_UNKNOWN = "Audits may have stopped this version, and the store that would tell has not answered yet."


class Reviews:
    def __init__(self, location: str, settings: Settings, registry: Registry, metrics: Metrics) -> None:
        self.store, self._settings, self._registry = Store(location, create=True), settings, registry
        self._dropped = metrics.store_dropped
        for cause in ("size", "age", "unwritten"):
            self._dropped(cause)
        self._stops: dict[tuple[str, int], str] | None = None
        self._unwritten: deque[Entry] = deque()
        self._taken_bytes = self._written_bytes = 0  # each has one writer, so the event loop needs no lock
        self._problem: str | None = None
        self._drop_at = 0.0
        self._syncing, self._closing = threading.Lock(), threading.Event()
        self._calls = ThreadPoolExecutor(4, "ap2-store")  # so that a store that hangs holds up nothing else
        self.sync()
        self._thread = threading.Thread(target=self._keep_in_sync, name="ap2-store-sync", daemon=True)
        self._thread.start()

    async def take(self, request: InferRequest, answers: Answers, decoder: Decoder) -> Answers:
        """Applies a stop, draws the audits, and keeps what needs a person."""
        model, options = request.model, request.options
        reason = _STOPS_UNKNOWN if self._stops is None else self._stops.get((model.name, model.version))
        if "decision" not in answers.columns[options.method]:
            reason = reason or why_no_decisions(model, self._settings.promises)
        answers = answers.reviewed([reason] * len(request.inputs))
        if request.is_preview:
            return answers
        contents = [one.tobytes() if isinstance(one, np.ndarray) else one.data for one in request.inputs]
        size = sum(map(len, contents)) // _HASHING_SPEEDUP
        ids = await decoder.run(lambda: [_id(model.name, content) for content in contents], size)
        # The id draws the audit, so an image gets no second chance by being sent again.
        audits = [int(id[:12], 16) < self._settings.audit_share * 16**12 for id in ids]
        columns, classes = answers.columns[options.method], model.task.output_names
        decisions = columns.get("decision", [None] * len(ids))
        for i, (id, audit, why) in enumerate(zip(ids, audits, columns["review_reason"], strict=True)):
            if audit or why or decisions[i] == REVIEW:
                short_list = [classes[k] for k in columns[RANKING][i, :_SHORT_LIST]]
                promises = options.model_dump_json(include={"max_error", "max_miss"})
                answer = columns["label"][i], short_list, why, promises, bool(decisions[i] == ACCEPT)
                name, data = await _file(request, i, decoder)
                drawn = audit, audit or bool(reason), time.time()
                self._keep(
                    Entry(id, model.name, model.version, model.digest, classes, name, data, *answer, *drawn)
                )
        added = {"id": np.array(ids, object), "audit": np.array(audits)}
        return Answers({method: one | added for method, one in answers.columns.items()}, answers.timings_ms)

    async def call(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(_CALL_S):
                with suppress(NotStoredError):
                    return await asyncio.wrap_future(self._calls.submit(self._between_syncs, work))
                await asyncio.sleep(2 * _SYNC_S)  # another worker may be about to write the image
                return await asyncio.wrap_future(self._calls.submit(self._between_syncs, work))
        except TimeoutError:
            raise StoreError(f"The store has not answered in {_CALL_S} s. Try again.") from None

    def status(self) -> list[ModelStatus]:
        served = self._registry.models.items()
        return self.store.status({m: some for m, some in served if "label" in some[max(some)].task.gives})

    def gauges(self) -> list[Metric]:
        scrape = self._calls.submit(self._between_syncs, self.status)
        with suppress(Ap2Error, TimeoutError):
            return store_gauges(scrape.result(_SCRAPE_S), is_up=not self._problem)
        scrape.cancel()
        return store_gauges([], is_up=False)

    def sync(self) -> None:
        with self._syncing:
            try:
                stops = self.store.stops()
                for (model, version), reason in stops.items() - (self._stops or {}).items():
                    log(logging.ERROR, "acceptance stopped", model=model, version=version, cause=reason)
                self._stops = stops
                self._write()
                problem = None
            except Exception as error:  # whatever it is, the next round must come
                problem = str(error)
            if bool(problem) != bool(self._problem):
                level, event = (logging.ERROR, "store failing") if problem else (logging.INFO, "store back")
                log(level, event, cause=problem or self._problem)
            self._problem = problem

    def close(self) -> None:
        self._closing.set()
        self._calls.shutdown(wait=False, cancel_futures=True)
        self._thread.join(5)

    def _between_syncs(self, work: Callable[[], T]) -> T:
        """`work` sees all that this worker has answered, and the next prediction sees what `work` did."""
        self.sync()
        result = work()
        self.sync()
        return result

    def _keep(self, entry: Entry) -> None:
        if self._taken_bytes - self._written_bytes > _UNWRITTEN_BYTES / (1 if entry.audit else 2):
            self._dropped("unwritten").inc()
        else:
            self._taken_bytes += len(entry.data) + _ENTRY_BYTES
            self._unwritten.append(entry)

    def _write(self) -> None:
        if not self._unwritten and time.monotonic() < self._drop_at:
            return
        limits = self._settings.store_max_mb * 1e6, self._settings.store_max_days * 86_400
        waiting, left = self._unwritten, len(self._unwritten)
        for start in range(0, max(left, 1), _WRITES_AT_ONCE):
            entries = [waiting[i] for i in range(min(left - start, _WRITES_AT_ONCE))]
            dropped = self.store.add(entries, *limits)
            self._written_bytes += sum(len(waiting.popleft().data) + _ENTRY_BYTES for _ in entries)
            for cause, count in dropped.items():
                self._dropped(cause).inc(count)
            self._drop_at = time.monotonic() + (0 if dropped else _DROP_EVERY_S)

    def _keep_in_sync(self) -> None:
        while not self._closing.wait(_SYNC_S):
            self.sync()
        self.sync()
        self.store.close()


def _id(model: str, content: bytes) -> str:
    """The same in every worker."""
    digest = hashlib.sha256(model.encode() + b"\0")
    digest.update(content)
    return digest.hexdigest()[:32]


async def _file(request: InferRequest, index: int, decoder: Decoder) -> tuple[str, bytes]:
    """Its name and its content. A preprocessed tensor is kept as the picture that it stands for."""
    one, given = request.inputs[index], request.preprocessing
    if not isinstance(one, np.ndarray):
        return printable(one.name[:255]), one.data
    levels = (one.T * given.std + given.mean).T[:: -1 if given.channel_order == "bgr" else 1]
    pixels = np.rint(255 * levels.clip(0, 1)).astype(np.uint8)
    return f"image-{index}", await decoder.run(lambda: as_png(pixels), one.nbytes)
