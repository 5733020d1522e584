"""Running the application under uvicorn, in one process or several."""

import asyncio
import functools
import gc
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Literal

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from ap2serve.errors import Ap2Error
from ap2serve.http.app import create_app
from ap2serve.images.formats import align_pillow_limit
from ap2serve.serving.logs import configure_logging, log, logger
from ap2serve.serving.settings import Settings

# Longer than load balancers' usual 60 s, so that they close an idle connection first and never race us.
_KEEP_ALIVE_S = 75
_ACCEPTS_A_ROUND = 16
STARTUP_FAILURE = 3


def run_server(settings: Settings) -> None:
    configure_logging(settings.log_level, settings.log_format)
    # Bound at once, to report a taken port; it accepts connections only when the models are warm.
    with _bind(settings.host, settings.port) as listener:
        if settings.workers > 1:
            _run_workers(settings, listener)
            return
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
        app = _start(settings)
        _announce(settings, listener)
        uvicorn.Server(_config(lambda: app, settings)).run(_copies(listener))


def _run_workers(settings: Settings, listener: socket.socket) -> None:
    with tempfile.TemporaryDirectory(prefix="ap2-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # workers read it as they import prometheus_client
        config = _config(functools.partial(_start_worker, settings), settings)
        supervisor = _extensions()[1](config, _copies(listener))
        _announce(settings, listener)
        supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise Ap2Error("A worker could not start. The log above has the cause.")


def _start_worker(settings: Settings) -> ASGIApp:
    configure_logging(settings.log_level, settings.log_format)
    try:
        return _start(settings)
    except Exception as error:  # of any kind, or the supervisor would start workers for ever
        logger.error("A worker cannot start: %s", error, exc_info=not isinstance(error, Ap2Error))
        # At once: while Python winds down, the supervisor would take the worker for hung, and wait.
        os._exit(STARTUP_FAILURE)


def _start(settings: Settings) -> ASGIApp:
    align_pillow_limit(settings.max_megapixels)
    app = create_app(settings)
    # Collections stall every request. By default they would walk all imported modules, and be set off
    # by nothing more than the objects of requests in progress.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
    return app


def _config(factory: Callable[[], ASGIApp], settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=settings.workers,
        http=_extensions()[0],
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_lame_duck=settings.drain_s,
        timeout_graceful_shutdown=int(settings.timeout_s) + 2,
        timeout_worker_healthcheck=60,  # loading a large model can hold the interpreter for many seconds
    )


@functools.cache
def _extensions() -> tuple[type[asyncio.Protocol] | Literal["h11"], type[Multiprocess]]:
    try:
        from ap2serve.http.uvicorn_internals import Protocol, Supervisor, check

        asyncio.run(check())
    except Exception as error:
        log(logging.WARNING, "using stock uvicorn, which is slower under load", cause=repr(error))
        return (
            "h11",
            Multiprocess,
        )  # unlike the stock httptools protocol, h11 limits the size of a request's head
    return Protocol, Supervisor


def _bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        message = f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        raise Ap2Error(message) from error
    return listener


def _copies(listener: socket.socket) -> list[socket.socket]:
    """uvloop accepts one connection a round from each socket. Under load, probes would wait in the backlog."""
    return [listener, *(listener.dup() for _ in range(_ACCEPTS_A_ROUND - 1 if os.name == "posix" else 0))]


def _announce(settings: Settings, listener: socket.socket) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log(logging.INFO, "serving", url=f"http://{host}:{listener.getsockname()[1]}", workers=settings.workers)
