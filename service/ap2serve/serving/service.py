"""The state of one server process, which the routes share."""

import logging
import os
import threading

from starlette.requests import Request

from ap2serve.backend.devices import choose_device, usable_cores
from ap2serve.serving.logs import log
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.pipeline import Pipeline
from ap2serve.serving.registry import Registry
from ap2serve.serving.settings import Settings


class Service:
    """Every model is loaded and warm by the time this exists."""

    def __init__(self, settings: Settings) -> None:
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
        self.registry = Registry(settings, device, self.metrics)
        self.pipeline = Pipeline(settings, device, self.metrics)
        self.draining = False
        self.held_body_bytes = 0
        self._stop = threading.Event()
        self._watcher = threading.Thread(
            target=self.registry.watch, args=(settings.reload_s, self._stop), name="ap2-reload", daemon=True
        )
        if settings.reload_s:
            self._watcher.start()

    def close(self) -> None:
        self._stop.set()
        self.pipeline.close()
        if self._watcher.is_alive():
            self._watcher.join()


def service_of(request: Request) -> Service:
    service: Service = request.scope["ap2.service"]
    return service
