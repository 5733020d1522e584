"""Running the application under uvicorn, in one process or several."""

import asyncio
import functools
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Literal

import uvicorn

from ap2serve.errors import Ap2Error
from ap2serve.http.app import create_app
from ap2serve.images.formats import align_pillow_limit
from ap2serve.serving.logs import configure_logging, log, logger
from ap2serve.serving.settings import Settings
from ap2serve.serving.supervisor import Supervisor
from ap2serve.serving.worker import Link

# Longer than load balancers' usual 60 s, so that they close an idle connection first and never race us.
_KEEP_ALIVE_S = 75
_ACCEPTS_A_ROUND = 16
_OPEN_FILES = 65_536


def run_server(settings: Settings) -> None:
    configure_logging(settings.log_level, settings.log_format)
    _allow_more_open_files()
    # Bound at once, to report a taken port; it accepts connections only when the models are warm.
    with _bind(settings.host, settings.port) as listener:
        _announce_keys(settings, listener)
        if settings.workers == 1:
            server = _start(settings)
            _announce(settings, listener)
            _serve(server, listener)
        else:
            _announce(settings, listener)
            # Left open, the supervisor's socket would go on queueing connections that no worker takes.
            Supervisor(settings, functools.partial(_work, settings, listener)).run(on_stop=listener.close)


def _work(settings: Settings, listener: socket.socket, link: Link) -> None:
    configure_logging(settings.log_level, settings.log_format)
    link.open(settings.stop_s)
    with suppress(KeyboardInterrupt):
        try:
            server = _start(settings, link)
        except Exception as error:
            logger.error("A worker cannot start: %s", error, exc_info=not isinstance(error, Ap2Error))
            sys.exit(1)
        _serve(server, listener)


def _start(settings: Settings, link: Link | None = None) -> uvicorn.Server:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
    align_pillow_limit(settings.max_megapixels)
    protocol = _protocol()
    # Collections stall every request. By default they would walk all imported modules, and be set off
    # by nothing more than the objects of requests in progress. Models come later, so that they can be freed.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
    config = uvicorn.Config(
        create_app(settings, link),
        workers=settings.workers,
        http=protocol,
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
    return uvicorn.Server(config)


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


def _protocol() -> type[asyncio.Protocol] | Literal["h11"]:
    try:
        from ap2serve.http.uvicorn_internals import Protocol, check

        asyncio.run(check())
    except Exception as error:
        log(logging.WARNING, "using stock uvicorn, which is slower under load", cause=repr(error))
        return "h11"  # unlike the stock httptools protocol, it limits a head and reads a body after `Upgrade`
    return Protocol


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


def _announce_keys(settings: Settings, listener: socket.socket) -> None:
    if settings.api_keys:
        log(logging.INFO, "API keys are required", keys=len(set(settings.api_keys)))
    else:
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        reach = "on this machine" if is_local else f"who can reach {settings.host}"
        risk = f"Anyone {reach} can use the server. Set --api-key to prevent that."
        log(logging.INFO if is_local else logging.WARNING, "no API key is required", risk=risk)
    for variable in ("AP2_API_KEY", "AP2_API_KEY_FILE"):
        if os.environ.get(variable) == "":  # Compose passes an unset variable on like this, so it is no error
            log(logging.WARNING, "a variable for keys is set, but empty", variable=variable)


def _announce(settings: Settings, listener: socket.socket) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log(logging.INFO, "serving", url=f"http://{host}:{listener.getsockname()[1]}", workers=settings.workers)
