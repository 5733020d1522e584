"""Starts each server on loopback with given settings, and says how to send it one picture."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

PEERS = Path(__file__).resolve().parent / "peers"


class Launch(NamedTuple):
    command: list
    path: str
    body: dict


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ap2serve(peers, folder, picture, port, settings):
    options = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "ap2serve", "serve", f"--port={port}", "--log-level=warning", *options]
    return Launch(command, "/predict", {"images": [picture]})


def litserve(peers, folder, picture, port, settings):
    command = [peers / "bin/python", PEERS / "litserve_server.py", json.dumps({**settings, "port": port})]
    return Launch(command, "/predict", {"images": [picture]})


def mlserver(peers, folder, picture, port, settings):
    server = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port(), "metrics_endpoint": None}
    server |= {"debug": False, "gzip_enabled": False, "parallel_workers": settings["workers"]}
    model = {"name": "plain", "implementation": "mlserver_model.Classifier"}
    model |= {"max_batch_size": settings["batch"], "max_batch_time": settings["wait_ms"] / 1000}
    model |= {"parameters": {"extra": {"threads": settings["threads"]}}}
    (folder / "settings.json").write_text(json.dumps(server))
    (folder / "model-settings.json").write_text(json.dumps(model))
    body = {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": [picture]}]}
    return Launch([peers / "bin/mlserver", "start", folder], "/v2/models/plain/infer", body)


@contextmanager
def running(launch, port, folder):
    """The URL and the first reply, once the server answers. Its workers end with it."""
    url, log = f"http://127.0.0.1:{port}{launch.path}", folder / "server.log"
    environment = {**os.environ, "PYTHONPATH": str(PEERS)}
    with log.open("w") as output:
        server = subprocess.Popen(
            launch.command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 60
        while not (reply := _answer(url, launch.body)):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{launch.command} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.3)
        yield url, reply
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(2)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answer(url, body):
    with suppress(httpx.HTTPError):
        return httpx.post(url, json=body, trust_env=False).raise_for_status().json()
