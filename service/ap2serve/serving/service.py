"""The state of one server process, which the routes share."""

import logging
import os
import threading
from collections.abc import Callable

from ap2serve.backend.devices import choose_device, usable_cores
from ap2serve.serving.decoding import Ration
from ap2serve.serving.logs import log
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.pipeline import Pipeline
from ap2serve.serving.readings import exposition
from ap2serve.serving.registry import Registry
from ap2serve.serving.settings import Settings
from ap2serve.serving.watchdog import Watchdog
from ap2serve.serving.worker import Link, Report

# Pieces of large bodies read in one round of the event loop. With hundreds, probes would wait for seconds.
_LARGE_READS_A_ROUND = 4


class Service:
    """Every model is loaded and warm by the time this exists."""

    def __init__(self, settings: Settings, link: Link | None = None) -> None:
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
        self.registry = Registry(settings, device, self.metrics, link.others if link else None)
        self.watchdog = Watchdog(settings.timeout_s)
        self.pipeline = Pipeline(settings, device, self.metrics, self.watchdog)
        self.is_draining: Callable[[], bool] = lambda: False
        self.held_body_bytes = 0
        self.large_reads = Ration(_LARGE_READS_A_ROUND)
        self._link = link
        self._watcher = threading.Thread(
            target=self.registry.watch, args=(settings.reload_s,), name="ap2-reload", daemon=True
        )
        self._watcher.start()
        if link:
            link.report = lambda: Report(
                self.registry.served(), self.metrics.reading(), self.watchdog.problem()
            )

    def exposition(self) -> bytes:
        """The metrics of all workers. It waits for them, so it is not for the event loop."""
        return exposition((self._link and self._link.all_readings()) or self.metrics.reading())

    def close(self) -> None:
        self.registry.close()
        self.pipeline.close()
        self._watcher.join(5)
