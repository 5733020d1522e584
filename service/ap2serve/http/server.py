"""Running the application under uvicorn, in one process or several."""

import functools
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import uvicorn

from ap2serve.errors import Ap2Error, OptionError
from ap2serve.http.app import create_app
from ap2serve.http.protocol import HttpProtocol
from ap2serve.images.formats import align_pillow_limit
from ap2serve.serving.logs import configure_logging, log, logger
from ap2serve.serving.settings import Settings
from ap2serve.serving.supervisor import Supervisor
from ap2serve.serving.watchdog import Watchdog
from ap2serve.serving.worker import SupervisorChannel

# Longer than load balancers' usual 60 s, so that they close an idle connection first and never race us.
_KEEP_ALIVE_S = 75
_ACCEPTS_A_ROUND = 16
_OPEN_FILES = 65_536
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
UNHEALTHY_S = 30


def run_server(settings: Settings) -> None:
    _prepare_process(settings)
    _allow_more_open_files()
    # Bound at once, to report a taken port; it accepts connections only when the models are warm.
    with _bind(settings.host, settings.port) as listener:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        settings = replace(settings, built_in_only=not (is_local or settings.api_key or settings.no_auth))
        _check_store(settings)
        _announce_keys(settings, is_local)
        if settings.workers == 1:
            server = _start(settings)
            _announce(settings, listener)
            _serve(server, listener)
        else:
            _announce(settings, listener)
            # Left open, the supervisor's socket would go on queueing connections that no worker takes.
            Supervisor(settings, functools.partial(_work, settings, listener)).run(on_stop=listener.close)


def _work(settings: Settings, listener: socket.socket, supervisor: SupervisorChannel) -> None:
    _prepare_process(settings)
    supervisor.open(settings.stop_s)
    try:
        server = _start(settings, supervisor)
    except Exception as error:
        logger.error("A worker cannot start: %s", error, exc_info=not isinstance(error, Ap2Error))
        sys.exit(1)
    _serve(server, listener)


def _prepare_process(settings: Settings) -> None:
    configure_logging(settings.log_level, settings.log_format)
    # No handler raises, since it may run inside a finaliser or a library that swallows exceptions.
    # Until the models are loaded there is no request to finish.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    if os.name == "posix":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _start(settings: Settings, supervisor: SupervisorChannel | None = None) -> uvicorn.Server:
    align_pillow_limit(settings.max_megapixels)
    # Collections stall every request. By default they would walk all imported modules, and be set off
    # by nothing more than the objects of requests in progress. Models come later, so that they can be freed.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
    app = create_app(settings, supervisor)
    service = app.state.service
    config = uvicorn.Config(
        app,
        workers=settings.workers,
        http=HttpProtocol,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_lame_duck=settings.drain_s,
        timeout_graceful_shutdown=int(settings.timeout_s) + 2,
    )
    server = uvicorn.Server(config)
    service.is_draining = lambda: server.should_exit
    for number in _STOP_SIGNALS:  # uvicorn raises the signal again once it has drained
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    if os.name == "posix":
        signal.signal(signal.SIGHUP, lambda *_: service.registry.rescan())
    if supervisor is None:
        threading.Thread(target=_exit_when_unhealthy, args=(service.watchdog,), daemon=True).start()
    return server


def _exit_when_unhealthy(watchdog: Watchdog) -> None:
    """Docker and systemd restart a process that exits, but not one whose probes fail."""
    seconds = 0
    while seconds < UNHEALTHY_S:
        time.sleep(1)
        seconds = seconds + 1 if watchdog.problem() else 0
    log(logging.ERROR, "the server is unhealthy, so it exits", cause=watchdog.problem())
    os._exit(1)


def _serve(server: uvicorn.Server, listener: socket.socket) -> None:
    listener.setblocking(False)  # or `dup` would make it block, in the other workers too
    # uvloop accepts one connection a round from each socket. Under load, probes would wait in the backlog.
    copies = [listener.dup() for _ in range(_ACCEPTS_A_ROUND - 1 if os.name == "posix" else 0)]
    try:
        server.run([listener, *copies])
    finally:
        last_resort = threading.Timer(10, os._exit, [1])  # Python would wait for a stuck thread for ever
        last_resort.daemon = True
        last_resort.start()


def _allow_more_open_files() -> None:
    """Each connection takes one, and many systems start a process with 1,024."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard)
            )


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


def _check_store(settings: Settings) -> None:
    """Before any worker starts, so that a mistake is told once, and they do not all set it up at once."""
    if settings.store is None:
        return
    if settings.built_in_only:
        raise OptionError(
            "Anyone who can reach this machine could see and label the images in the store. "
            "Give --api-key (AP2_API_KEY), or --no-auth (AP2_NO_AUTH=1) if that is what you want."
        )
    from ap2serve.review.store import Store  # it needs an extra

    Store(settings.store, create=True).close()


def _announce_keys(settings: Settings, is_local: bool) -> None:
    if settings.api_key:
        log(logging.INFO, "API keys are required", keys=len(set(settings.api_key)))
    else:
        reach = "on this machine" if is_local else f"who can reach {settings.host}"
        risk = f"Anyone {reach} can use the server. Set --api-key to prevent that."
        log(logging.WARNING if settings.built_in_only else logging.INFO, "no API key is required", risk=risk)


def _announce(settings: Settings, listener: socket.socket) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log(logging.INFO, "serving", url=f"http://{host}:{listener.getsockname()[1]}", workers=settings.workers)
