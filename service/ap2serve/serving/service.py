"""One server process: its models and threads, and `infer`, which every route calls for its answers."""

import logging
import os
import threading
from collections.abc import Callable

from prometheus_client import generate_latest

from ap2serve.backend.devices import choose_device, usable_cores
from ap2serve.inference.model import Answers
from ap2serve.inference.options import Options
from ap2serve.serving.admission import Admission
from ap2serve.serving.decoding import Decoder, Throttle
from ap2serve.serving.defaults import with_default_promises
from ap2serve.serving.logs import log
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.pipeline import InferRequest, Pipeline
from ap2serve.serving.readings import Reading, merged
from ap2serve.serving.registry import Registry
from ap2serve.serving.settings import Settings
from ap2serve.serving.watchdog import Watchdog
from ap2serve.serving.worker import Heartbeat, SupervisorChannel

# Pieces of large bodies read in one round of the event loop. With hundreds, probes would wait for seconds.
_LARGE_READS_A_ROUND = 4


class Service:
    """Every model is loaded and warm by the time this exists."""

    def __init__(self, settings: Settings, supervisor: SupervisorChannel | None = None) -> None:
        device = choose_device(
            settings.device,
            settings.threads or max(1, usable_cores() // settings.workers),
            gpu_memory_mb=settings.gpu_memory_mb,
            processes=settings.workers,
        )
        log(
            logging.INFO,
            "device chosen",
            pid=os.getpid(),
            device=f"{device.name}:{device.index}" if device.index else device.name,
            threads=device.threads,
            reason=device.reason,
        )
        self.settings = settings
        self.metrics = Metrics()
        self.registry = Registry(settings, device, self.metrics, supervisor.others if supervisor else None)
        self.reviews = None
        if settings.store is not None:
            from ap2serve.serving.reviews import Reviews  # it needs an extra

            self.reviews = Reviews(settings.store, settings, self.registry, self.metrics)
        self.watchdog = Watchdog(settings.timeout_s)
        self.admission = Admission(settings, self.metrics)
        self.decoder = Decoder(device.threads, settings.max_megapixels, self.watchdog)
        max_batch = settings.max_batch or device.batch_size
        self._pipeline = Pipeline(self.decoder, max_batch, self.metrics, self.watchdog)
        self.is_draining: Callable[[], bool] = lambda: False
        self.large_reads = Throttle(_LARGE_READS_A_ROUND)
        self.supervisor = supervisor
        self._watcher = threading.Thread(
            target=self.registry.watch, args=(settings.reload_s,), name="ap2-reload", daemon=True
        )
        self._watcher.start()
        if supervisor:
            supervisor.heartbeat = lambda: Heartbeat(
                self.registry.served(),
                self.metrics.reading(),
                self.watchdog.problem(),
                self.admission.queue_depth,
            )
            supervisor.report()

    async def infer(self, request: InferRequest) -> tuple[Options, Answers]:
        """Admits the request, answers it and records it. Also gives its options, with the server's defaults."""
        model = request.model
        options = with_default_promises(request.options.seeded(), model, self.settings.promises)
        with self.admission.inference(len(request.inputs), options):
            model.task.check_options(options)
            request = request._replace(options=options)
            answers = await self._pipeline.answer(request)
            if self.reviews and "label" in model.task.gives:
                answers = await self.reviews.take(request, answers, self.decoder)
        if not request.is_preview:
            self.metrics.observe_request(model, options, answers, request.deadline.started)
        return options, answers

    def exposition(self) -> bytes:
        """The metrics of all workers. It waits for the supervisor and the store, so it is not for the event loop."""
        of_workers = self.supervisor.report(scrape=True) if self.supervisor else [self.metrics.reading()]
        of_store = Reading(self.reviews.gauges() if self.reviews else [], {})
        return generate_latest(merged([*of_workers, of_store]))

    def close(self) -> None:
        if self.reviews:
            self.reviews.close()
        self.registry.close()
        self._pipeline.close()
        self.decoder.close()
        self._watcher.join(5)
